PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: test lint format schema

test: lint
	$(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

schema: $(INSTALLED)
	$(BIN)/python -c 'from shardplan.plan.io import write_schema; write_schema("docs/plan.schema.json")'

# torch goes in first and pinned: the committed plans were traced with this version.
$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet -e ".[hf,dev]"
	touch $@

.PHONY: sweep op-table

sweep: $(INSTALLED)
	OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m sweep

op-table: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m sweep.op_table
