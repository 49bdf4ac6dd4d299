PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests mostly wait for other processes, so a few more of them than cores is fastest.
TEST_PROCESSES ?= 3

.PHONY: demo test lint bench

demo: $(VENV)/installed
	$(BIN)/python -m mop --config docs/examples/census/mop.toml

test: $(VENV)/dev-installed
	$(BIN)/python -m pytest -n $(TEST_PROCESSES) $(TESTS)

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/dev-installed: $(VENV)/installed requirements-dev.txt
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@
