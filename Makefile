# `make check` and `make test` build the environment that they need, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The release that CI tests. `make TORCH=torch check` takes the newest instead.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: check test lint audit

check: $(VENV)/.triton
	$(BIN)/oracle check --target triton --effort quick

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

audit: $(VENV)/.triton
	$(BIN)/oracle audit

$(VENV)/.triton: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[triton]'
	touch $@

$(VENV)/.dev: $(VENV)/.triton
	$(BIN)/pip install --quiet --editable '.[triton,pallas,dev]'
	touch $@
