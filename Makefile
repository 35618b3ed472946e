PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint suite

demo: .venv/demo.installed
	$(BIN)/zeroskip demo

test: lint suite

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

suite: .venv/dev.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# Installs the package with one of its extras, and again whenever pyproject.toml changes.
.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
