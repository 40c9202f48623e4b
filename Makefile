# Each target sets up .venv first. Pick another interpreter with: make test PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart test test-slow lint benchmark

quickstart: .venv/has-digits
	$(BIN)/python examples/quickstart.py

test: .venv/has-test
	$(BIN)/pytest -q -n 2

test-slow: .venv/has-test
	$(BIN)/pytest -q -m slow

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy keras_bn export models
	$(BIN)/lint-imports --no-cache

benchmark: .venv/has-benchmark
	for part in layer statistics fold export int8; do $(BIN)/python -m tests.benchmarks.$$part || exit; done

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
