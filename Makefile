PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint

install: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpro-data needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	@touch $@

demo: install
	$(BIN)/gpro-data demo

test: install
	$(BIN)/pytest

# mypy names a package after its folder, so it reads the root through a link called gpro_data.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@link=$$(mktemp -d) && trap 'rm -r "$$link"' EXIT && ln -s "$(CURDIR)" "$$link/gpro_data" && cd "$$link" && \
		"$(CURDIR)/$(BIN)/mypy" --config-file gpro_data/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" gpro_data
