PYTHON ?= python3
VENV ?= .venv
RESOLUTION ?= highest
UPGRADE :=
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
RESOLVE := env MACOSX_DEPLOYMENT_TARGET=14.0 $(BIN)/uv pip compile pyproject.toml --all-extras \
  --no-header --no-annotate --quiet

.PHONY: demo test lint test-lowest test-tokenizers wheels bench notebooks

demo: $(VENV)/.package
	$(BIN)/hivemem demo

# Many tests start a new process, which would compile the package again if Python writes no bytecode.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q langchain_hivemem tests/support
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

# Without --upgrade, an installed version would stay when its floor is lowered.
test-lowest:
	$(MAKE) test VENV=.venv-lowest RESOLUTION=lowest-direct UPGRADE=--upgrade

# `make test` has tokenizers 1.x. This puts 0.x, which has another API, ahead of it on the path.
test-tokenizers: $(VENV)/.dev
	$(INSTALL) --no-deps --target $(VENV)/tokenizers-0 "tokenizers<1"
	PYTHONPATH=$(abspath $(VENV))/tokenizers-0 $(BIN)/pytest tests/search/embeddings

# pip prefers a newer source release to an older wheel, so both resolutions must be the same.
wheels: | $(BIN)/uv
	@for platform in aarch64-apple-darwin x86_64-pc-windows-msvc; do for python in 3.11 3.14; do \
	  resolve="$(RESOLVE) --python-platform $$platform --python-version $$python"; \
	  $$resolve --only-binary :all: >$(VENV)/wheels.txt && $$resolve | diff $(VENV)/wheels.txt - \
	    && echo "$$platform, Python $$python: every dependency has a wheel" || exit 1; \
	done; done

# DATA names the data sets for the recall tables, and LOCOMO that one of them. docs/benchmarks.md
# describes them. QUALITY is the arguments of benchmarks.quality, which name a chat model's server.
bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.hive
	$(if $(DATA),$(BIN)/python -m benchmarks.caching $(DATA))
	$(BIN)/python -m benchmarks.conversations $(LOCOMO)
	$(BIN)/python -m benchmarks.recall $(DATA) $(if $(DATA),--chart docs/recall.png)
	$(if $(DATA),$(BIN)/python -m benchmarks.recall_weights $(DATA) --held-out)
	$(BIN)/python -m benchmarks.recall_languages --model $(or $(MULTILINGUAL),multilingual)
	$(if $(DATA),$(INSTALL) "mem0ai>=2.2" && $(BIN)/python -m benchmarks.mem0_recall $(DATA))
	$(BIN)/python -m benchmarks.scale $(DATA)
	$(BIN)/python -m benchmarks.history
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.notes
	$(BIN)/python -m benchmarks.notes_store
	$(BIN)/python -m benchmarks.task_memory
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.teams
	$(BIN)/python -m benchmarks.organizations
	$(BIN)/python -m benchmarks.waits
	$(BIN)/python -m benchmarks.stress
	$(BIN)/python -m benchmarks.isolation
	$(if $(LOCOMO),$(BIN)/python -m benchmarks.notes_recall $(LOCOMO))
	$(if $(QUALITY),$(BIN)/python -m benchmarks.quality $(QUALITY))

notebooks: $(VENV)/.dev
	$(BIN)/python -m tests.test_notebooks

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check uv

$(VENV)/.package: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

# llama-index-core is never imported. Its wheel holds tiktoken's vocabularies, so tests and
# benchmarks count real tokens without a download.
$(VENV)/.dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) --resolution $(RESOLUTION) $(UPGRADE) --editable ".[postgres,gemini,mcp]" --group dev
	$(INSTALL) --no-deps "llama-index-core>=0.14,<0.15"
	touch $@
