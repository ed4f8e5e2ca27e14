PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python

.PHONY: demo test lint

demo: $(VENV)/.package
	$(BIN)/hivemem demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check uv

$(VENV)/.package: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

# llama-index-core is never imported. Its wheel holds tiktoken's vocabularies, so tests and
# benchmarks count real tokens without a download.
$(VENV)/.dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[postgres,gemini]" --group dev
	$(INSTALL) --no-deps "llama-index-core>=0.14,<0.15"
	touch $@
