PYTHON ?= python3
BIN := .venv/bin
# To choose a build of torch, name it here: make serve TORCH="torch --index-url https://download.pytorch.org/whl/cpu"
TORCH ?= torch==2.13.0
STUBS ?= proto

.PHONY: serve test lint proto bench gpu-check

serve: .venv/installed
	$(BIN)/trifocal serve $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest $(ARGS)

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

# Installs nothing, so that it runs with no network: in .venv if there is one, otherwise in the current environment.
gpu-check:
	PYTHONPATH=.:proto:kernels:models:shard:router HF_HUB_OFFLINE=1 $(firstword $(wildcard $(BIN)/python) $(PYTHON)) \
		-m pytest tests/gpu --device cuda $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
