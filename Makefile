PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip

.PHONY: demo test lint suite

demo: .venv/demo.installed
	$(BIN)/zeroskip demo

test: lint suite

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

suite: .venv/dev.installed .venv/nvrtc-12.8
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# Installs the package with one of its extras, and again whenever pyproject.toml changes.
.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(PIP) install --quiet --editable ".[$*]"
	touch $@

# A second compiler for the compile checks, where PyTorch does not find it.
.venv/nvrtc-12.8: | $(BIN)/pip
	$(PIP) install --quiet --target $@ "nvidia-cuda-nvrtc-cu12==12.8.93; sys_platform == 'linux'"

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --quiet uv

$(BIN)/pip:
	$(PYTHON) -m venv .venv
