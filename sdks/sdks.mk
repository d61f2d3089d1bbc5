# The generated clients for other languages, and the checks on the protocol that they rely on.

BUF := $(UV) tool run --quiet --from buf-bin==1.75.0 buf
BASELINE := sdks/baseline
NODE_MODULES := sdks/typescript/node_modules/.package-lock.json

.PHONY: sdks sdk-typescript sdk-cpp test-sdks check-protos proto-baseline

sdks: sdk-typescript sdk-cpp

sdk-typescript: $(UV) $(NODE_MODULES)
	$(BUF) generate --template sdks/typescript/buf.gen.yaml
	npm --prefix sdks/typescript run --silent build

$(NODE_MODULES): sdks/typescript/package.json sdks/typescript/package-lock.json
	npm --prefix sdks/typescript ci --no-audit --no-fund

sdk-cpp:
	cmake -S sdks/cpp -B build/sdks/cpp --log-level=WARNING
	+cmake --build build/sdks/cpp

test-sdks: setup sdks
	$(PYTEST) tests/sdks $(ARGS)

check: check-protos

check-protos: $(UV)
	$(BUF) lint
	$(BUF) breaking --against $(BASELINE)

# For a release: from then on, what protos/ has now may not be broken. Comments are left out.
proto-baseline: $(UV)
	rm -rf $(BASELINE)/motorpool && mkdir -p $(BASELINE)/motorpool/protos
	for file in protos/*.proto; do sed '/^ *\/\//d' $$file > $(BASELINE)/motorpool/$$file; done
	$(BUF) format --write $(BASELINE)
