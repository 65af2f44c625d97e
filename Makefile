VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
DEMO := --corpus .corpuscle/demo

.PHONY: demo test lint docs install test-models constraints

# `models` downloads the models, and the first --cross-encoder search converts the reranker. Both happen once.
demo: install
	$(BIN)/corpuscle models $(DEMO)
	$(BIN)/corpuscle ingest examples $(DEMO)
	$(BIN)/corpuscle search "purchase price" --top 3 --cross-encoder $(DEMO)
	$(BIN)/corpuscle ask "What is the purchase price after the amendment?" $(DEMO)

test: test-models
	$(BIN)/python -m pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python scripts/write_reference.py

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -V 2>/dev/null | grep -qF ' $(VERSION).' || { echo 'Corpuscle needs Python $(VERSION); install it, or run make PYTHON=/path/to/it'; exit 1; }
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/python -m pip install --quiet uv; }
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	touch $@

test-models: install
	$(BIN)/python -m tests.support.models

constraints: install
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version $(VERSION) --extra dev --no-annotate --no-header \
		pyproject.toml --output-file constraints.txt
