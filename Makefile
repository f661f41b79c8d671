PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

unexport PYTHONDONTWRITEBYTECODE  # Modules are compiled when first used, not all at install.

.PHONY: demo test test-all quick lint docs install

demo: install
	$(BIN)/idag demo

test: install
	$(BIN)/pytest -n 2 -m "not slow"

test-all: install  # Adds several processes, the manual's examples and every algorithm's contract.
	$(BIN)/pytest -n 2

quick: install  # For everyday use: the maths, the readers, the settings and the stored formats.
	$(BIN)/pytest -n 2 tests/idag_data tests/rice_jax/test_consistency.py tests/idag_jax/training/test_loop.py \
		tests/idag_jax/algorithms/test_algorithm_1.py tests/idag_jax/solvers/test_linear_heads.py \
		tests/idag_bench/settings/test_config.py tests/integration/test_formats.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("idag-jax needs Python 3.11 or newer: try make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@touch $@
