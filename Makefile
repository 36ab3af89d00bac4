PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

.PHONY: run test test-all lint bench gpu-check

run: $(VENV)/has-base  ## train the main job
	$(BIN)/gaugelab fit -c clock

test: $(VENV)/has-test
	$(PYTEST) -m "not slow"

test-all: $(VENV)/has-test
	$(PYTEST)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

# `make bench ROWS=fisher` runs some of them.
ROWS := grokking optimizers fisher coefficient images jepa language branches sweep discovery ranks \
	sizes finetuning
bench: $(VENV)/has-bench
	set -e; for row in $(ROWS); do $(BIN)/python benchmarks/$$row.py; done

# `make gpu-check OFFLINE=1` uses $(PYTHON) and the packages it already has, and no network.
ifdef OFFLINE
gpu-check: GPU_PYTHON := PYTHONPATH=$(CURDIR)/build/site:$$PYTHONPATH $(PYTHON)
else
gpu-check: GPU_PYTHON := $(BIN)/python
gpu-check: $(VENV)/has-test
endif
gpu-check:
	@$(GPU_PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'No CUDA device.')"
	$(if $(OFFLINE),$(PYTHON) -m pip install --quiet --upgrade --no-index --no-deps --no-build-isolation --target build/site .)
	$(GPU_PYTHON) benchmarks/gpu_check.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
