PYTHON ?= python3
BIN := .venv/bin
# To choose a build of torch, name it here: make serve TORCH="torch --index-url https://download.pytorch.org/whl/cpu"
TORCH ?= torch==2.13.0
STUBS ?= proto

.PHONY: serve test test-slow lint proto docs bench soak gpu-counts gpu-wheels gpu-check gpu-test gpu-bench

serve: .venv/installed
	$(BIN)/trifocal serve $(ARGS)

# Two files at a time. Threads that wait must then sleep, or each would spin on the core that the other file needs.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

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

docs: .venv/installed
	$(BIN)/python -m trifocal.cli.flags_page > docs/flags.md

bench: .venv/installed-dev
	$(BIN)/python -m bench $(ARGS)

soak: .venv/installed-dev
	$(BIN)/python -m bench.soak $(ARGS)

gpu-counts: .venv/installed-dev
	$(BIN)/python -m bench.counts $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable .
	touch $@

# TGI's client comes without its pins, which would drag huggingface-hub and transformers back by a major version.
# AutoAWQ and GPTQModel only pack the tests' weights, and come without what that does not need: another torch, for one.
# GPTQModel has a folder of its own, since PEFT would import it, and it patches transformers.
GPTQMODEL := gptqmodel==7.7.0 defuser==0.0.28 device-smi==0.5.7 logbar==0.4.15 threadpoolctl==3.8.0 tokenicer==0.0.14
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps text-generation==0.7.0 autoawq==0.2.9
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/gptqmodel $(GPTQMODEL)
	touch $@

# The GPU check needs no network. It runs in .venv if there is one, and otherwise in the current Python, to which it
# adds the wheels in .whl if they are built for it.
DEVICE ?= cuda
GPU_PYTHON := $(firstword $(wildcard $(BIN)/python) $(PYTHON))
WHEELS := $(wildcard .whl/*.whl)
WHEELS_ABI := cpython-312-x86_64-linux-gnu
GPU_ABI = $(shell $(GPU_PYTHON) -c 'import sysconfig; print(sysconfig.get_config_var("SOABI"))')
GPU_SITE := $(if $(WHEELS),$(if $(filter $(WHEELS_ABI),$(GPU_ABI)),build/gpu-site))
# The wheels come before what is installed, since some of them replace an older version.
GPU_PATH := $(subst $() ,:,$(addprefix $(CURDIR)/,. proto telemetry kernels models shard router $(GPU_SITE)))
GPU_RUN := PYTHONPATH="$(GPU_PATH)$${PYTHONPATH:+:$$PYTHONPATH}" HF_HUB_OFFLINE=1 $(GPU_PYTHON)

# pip matches a platform tag exactly, so each that a wheel has is named.
gpu-wheels:
	rm -rf .whl
	$(GPU_PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 --implementation cp \
		$(foreach tag,_2_31 _2_28 _2_17 2014,--platform manylinux$(tag)_x86_64) --dest .whl -r tests/gpu/wheels.txt

gpu-check:
	@$(MAKE) --no-print-directory --keep-going --jobs=1 gpu-test gpu-bench

gpu-test: $(GPU_SITE)
	@$(GPU_RUN) -m tests.gpu --device $(DEVICE) $(ARGS)

gpu-bench: $(GPU_SITE)
	@$(GPU_RUN) -m bench.gpu_check --device $(DEVICE) $(BENCH_ARGS)

build/gpu-site: $(WHEELS)
	rm -rf $@ $@.new
	$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --no-cache-dir --target $@.new .whl/*.whl
	mv $@.new $@
