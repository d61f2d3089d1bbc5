# The generated clients for other languages, and the checks on the protocol that they rely on.

BUF := $(UV) tool run --quiet --from buf-bin==1.75.0 buf
BASELINE := sdks/baseline

.PHONY: check-protos proto-baseline

check: check-protos

check-protos: $(UV)
	$(BUF) lint
	$(BUF) breaking --against $(BASELINE)

# For a release: from then on, what protos/ has now may not be broken. Comments are left out.
proto-baseline: $(UV)
	rm -rf $(BASELINE)/motorpool && mkdir -p $(BASELINE)/motorpool/protos
	for file in protos/*.proto; do sed '/^ *\/\//d' $$file > $(BASELINE)/motorpool/$$file; done
	$(BUF) format --write $(BASELINE)
