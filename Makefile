PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: run test test-all lint bench

run: $(VENV)/has-base  ## train the main job
	$(BIN)/gaugelab fit -c clock

test: $(VENV)/has-test
	$(BIN)/pytest -m "not slow"

test-all: $(VENV)/has-test
	$(BIN)/pytest

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/grokking_step.py
	$(BIN)/python benchmarks/optimizer_step.py
	$(BIN)/python benchmarks/discovery.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
