PYTHON ?= python3
BIN := .venv/bin
# To choose a build of torch, name it here: make serve TORCH="torch --index-url https://download.pytorch.org/whl/cpu"
TORCH ?= torch==2.13.0
STUBS ?= proto
DEVICE ?= cuda
CHECK_PYTHON := $(firstword $(wildcard $(BIN)/python) $(PYTHON))

.PHONY: serve test test-slow lint proto bench soak gpu-check

serve: .venv/installed
	$(BIN)/trifocal serve $(ARGS)

# Two files at a time. Threads that wait must then sleep, or each would spin on the core that the other file needs.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

test: .venv/installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/installed-dev
	$(PYTEST) -m slow $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(MAKE) -s proto STUBS=$$fresh && \
	for stub in $$fresh/trifocal_proto/*; do \
		cmp -s $$stub proto/trifocal_proto/$${stub##*/} || { echo "The stubs are stale: run 'make proto'."; exit 1; }; \
	done

proto: .venv/installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -Iproto proto/trifocal_proto/generate.proto \
		--python_out=$(STUBS) --grpc_python_out=$(STUBS) --mypy_out=quiet:$(STUBS)

bench: .venv/installed-dev
	$(BIN)/python -m bench $(ARGS)

soak: .venv/installed-dev
	$(BIN)/python -m bench.soak $(ARGS)

# Installs nothing, so that it runs with no network: in .venv if there is one, otherwise in the current environment.
gpu-check: export PYTHONPATH := $(subst $() ,:,$(abspath . proto telemetry kernels models shard router))
gpu-check: export HF_HUB_OFFLINE := 1
gpu-check:
	$(CHECK_PYTHON) -m pytest tests/gpu --device $(DEVICE) $(ARGS)
	$(CHECK_PYTHON) -m bench.gpu_check --device $(DEVICE)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable .
	touch $@

# TGI's client comes without its pins, which would drag huggingface-hub and transformers back by a major version.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps text-generation==0.7.0
	touch $@
