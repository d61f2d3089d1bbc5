PYTHON ?= python3
# `gpu` where there is an NVIDIA card, else `cpu`.
RUNTIME ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo gpu || echo cpu)
# What `make test-gpu` and `make bench-gpu` run on: cuda or webgpu.
DEVICE ?= cuda
SWIFTSHADER ?= /usr/lib/chromium/vk_swiftshader_icd.json
ON_SWIFTSHADER := VK_ICD_FILENAMES=$(SWIFTSHADER) ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1

UV := $(or $(shell command -v uv),.tools/bin/uv)
BIN := .venv/bin
# Generated code runs on its generator's protobuf or later, so this pin is the client's floor.
PROTOC := $(UV) tool run --quiet --python '>=3.11,<3.13' --from grpcio-tools==1.65.5 \
	python -m grpc_tools.protoc -Imotorpool/protos=protos
PEERS := $(patsubst benchmarks/requirements/%.txt,build/peers/%/installed,$(wildcard benchmarks/requirements/*.txt))
# Version 0.1.0, which the benchmarks run beside this one.
RELEASED := a4d93d8
EXPORT := build/export
STAND_IN := build/cuda-stand-in
IMPORTED := build/imported
GENERATED := build/generated/motorpool/protos

# These suites compare bit for bit, which only the CPU promises.
PYTEST := CUDA_VISIBLE_DEVICES= UV=$(abspath $(UV)) $(BIN)/pytest

.PHONY: setup demo test test-quick test-slow test-wires test-export export-environment parity soak check bench
.PHONY: protos generated test-gpu test-swiftshader test-cuda-stand-in bench-gpu gpu-kit

setup: $(UV)
	$(UV) sync --quiet --locked --compile-bytecode --extra $(RUNTIME) --extra webgpu --extra sim --extra ray

.tools/bin/uv:
	$(PYTHON) -m venv .tools && .tools/bin/pip install --quiet uv || \
		$(PYTHON) -m pip install --quiet --upgrade --target .tools uv

demo: setup
	$(BIN)/python examples/demo/run.py

test: setup
	$(PYTEST) $(ARGS)

# All of `test` but the tests that start a server or a command. It takes about 90 seconds.
test-quick: setup
	$(PYTEST) --ignore=tests/system $(ARGS)

test-slow: setup
	$(PYTEST) tests/slow $(ARGS)

test-export: export-environment
	$(EXPORT)/bin/pytest tests/export $(ARGS)

# LeRobot needs Python 3.12. Under pyenv, uv sees only the versions that are switched on.
export-environment: setup
	PYENV_VERSION=$$(pyenv latest 3.12 2>/dev/null) UV_PROJECT_ENVIRONMENT=$(EXPORT) \
		$(UV) sync --quiet --locked --compile-bytecode --python 3.12 --extra cpu --extra export \
		--group trainers

test-gpu: $(IMPORTED)/made
	MOTORPOOL_TEST_DEVICE=$(DEVICE) $(BIN)/pytest tests/gpu $(ARGS)

test-swiftshader: $(IMPORTED)/made
	$(ON_SWIFTSHADER) MOTORPOOL_TEST_DEVICE=webgpu $(BIN)/pytest tests/gpu $(ARGS)

test-cuda-stand-in: $(IMPORTED)/made $(STAND_IN)/lib/stand_in.so
	PYTHONPATH=$(abspath $(STAND_IN)) LD_LIBRARY_PATH=$(abspath $(STAND_IN)/lib) \
		PATH="$(abspath $(STAND_IN)/lib):$$PATH" CUDA_VISIBLE_DEVICES=0 $(BIN)/pytest tests/cuda $(ARGS)

# The locked GPU build of ONNX Runtime, without NVIDIA's libraries.
$(STAND_IN)/lib/stand_in.so: $(wildcard tests/cuda/stand_in.*) uv.lock | setup
	$(UV) export --quiet --locked --extra gpu --no-hashes | grep '^onnxruntime-gpu' | \
		$(UV) pip install --quiet --no-deps --target $(STAND_IN) --requirement -
	$(BIN)/python -m tests.cuda.stand_in $(STAND_IN)

# Small LeRobot policies, imported once for the suites that have no torch.
$(IMPORTED)/made: $(wildcard engine/importing/lerobot/*.py) tests/export/bundles.py | export-environment
	rm -rf $(@D)
	$(EXPORT)/bin/python -m tests.export.bundles $(@D)
	touch $@

test-wires: setup build/peers/openpi/installed build/peers/vla-eval/installed
	$(PYTEST) tests/wires $(ARGS)

parity: setup build/peers/language/installed
	$(PYTEST) tests/parity --capture=no $(ARGS)

# Each peer gets an environment of its own.
build/peers/%/installed: benchmarks/requirements/%.txt | setup
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

build/peers/released/installed: | setup
	rm -rf build/released && mkdir -p build/released
	git archive $(RELEASED) | tar -x -C build/released
	UV_PROJECT_ENVIRONMENT=$(abspath $(@D)) $(UV) sync --quiet --locked --compile-bytecode \
		--project build/released --python $(abspath $(BIN)/python) --extra cpu
	touch $@

soak: setup
	$(PYTEST) tests/system/test_soak.py --long --capture=no --timeout=1800 $(ARGS)

check: setup generated
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright
	$(BIN)/lint-imports
	@for file in $(GENERATED)/*; do \
		cmp -s $$file protos/$${file##*/} || { echo "protos/$${file##*/} is stale: run make protos"; exit 1; }; \
	done

bench: export-environment $(PEERS) build/peers/released/installed
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m benchmarks $(ARGS)

bench-gpu: $(IMPORTED)/made
	MOTORPOOL_TEST_DEVICE=$(DEVICE) $(BIN)/python -m benchmarks gpu gpu_passes $(ARGS)

gpu-kit: $(IMPORTED)/made
	$(BIN)/python -m benchmarks.kit.prepare build/gpu-kit --uv $(UV) $(ARGS)

protos: generated
	cp $(GENERATED)/* protos/

generated: $(UV)
	@rm -rf build/generated && mkdir -p build/generated
	@$(PROTOC) --python_out=build/generated --pyi_out=build/generated \
		--grpc_python_out=build/generated $(addprefix motorpool/,$(wildcard protos/*.proto))

include sdks/sdks.mk
