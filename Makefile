PYTHON ?= python3
BIN := .venv/bin

# These folders build public models or call other projects' converters, as the manual does too.
MODEL_TESTS := tests/models tests/manual
LITERT := .venv/litert

.PHONY: demo test test-models test-litert lint docs bench runtimes notebooks

demo: .venv/.runtime
	$(BIN)/fx-samepad

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 -m "not slow" $(addprefix --ignore=,$(MODEL_TESTS) tests/litert)

test-models: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 -m slow --ignore=tests/litert

test-litert: $(LITERT)/.installed
	$(LITERT)/bin/python -m pytest -q tests/litert

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/sphinx-build -q -E -n --fail-on-warning docs build/docs

bench: .venv/.dev
	$(BIN)/python -m benchmarks

runtimes: $(LITERT)/.installed
	$(LITERT)/bin/python -m benchmarks.runtimes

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

# LiteRT needs an older typing_extensions than Jupyter does. Its environment lies over the main one.
$(LITERT)/.installed: .venv/.dev
	$(BIN)/python -m venv --without-pip $(LITERT)
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv/lib/*/site-packages)')" \
		> "$$(echo $(LITERT)/lib/*/site-packages)/main.pth"
	$(LITERT)/bin/python -m pip install -q --no-warn-conflicts 'litert-torch==0.10.*'
	touch $@
