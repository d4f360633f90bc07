PYTHON ?= python3
BIN := .venv/bin

# The slow tests, which build public models.
MODEL_TESTS := tests/test_models.py tests/test_mirror_models.py tests/test_quantization.py

.PHONY: demo test test-models lint bench notebooks

demo: .venv/.runtime
	$(BIN)/fx-samepad

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 $(addprefix --ignore=,$(MODEL_TESTS))

test-models: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 $(MODEL_TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev
	$(BIN)/python -m benchmarks

notebooks: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter execute --inplace notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ .venv/.runtime
