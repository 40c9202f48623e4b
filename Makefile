# Each target sets up .venv first. Pick another interpreter with: make test PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart test test-slow test-thorough lint reference benchmark

quickstart: .venv/has-digits
	$(BIN)/python examples/quickstart.py

test: .venv/has-test
	$(BIN)/pytest -q -n 2

test-thorough: .venv/has-test
	$(BIN)/pytest -q -n 2 -m thorough

test-slow: .venv/has-test
	$(BIN)/pytest -q -n 2 -m slow

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy keras_bn export models
	$(BIN)/lint-imports --no-cache

reference: .venv/has-test
	$(BIN)/python -m tests.reference

benchmark: .venv/has-benchmark
	for part in layer statistics fold export cost litert int8; do $(BIN)/python -m tests.benchmarks.$$part || exit; done

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
