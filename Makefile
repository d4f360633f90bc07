PYTHON ?= python3
BIN := .venv/bin

# The slow tests, which build public models, as the manual's examples do too.
MODEL_TESTS := $(addprefix tests/test_,models.py codecs.py families.py mirror_models.py onnx.py quantization.py runtimes.py limits.py docs.py)
LITERT := .venv/litert

.PHONY: demo test test-models test-litert lint bench runtimes notebooks

demo: .venv/.runtime
	$(BIN)/fx-samepad

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 $(addprefix --ignore=,$(MODEL_TESTS) tests/test_litert.py)

test-models: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 $(MODEL_TESTS)

test-litert: $(LITERT)/.installed
	$(LITERT)/bin/python -m pytest -q tests/test_litert.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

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
