PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A test waits for about two thirds of its time, so it takes six to keep two cores busy.
TEST_PROCESSES ?= 6
BENCH_VENV ?= .venv-bench
PM2_VERSION := 7.0.4
PM2 := $(BENCH_VENV)/pm2-$(PM2_VERSION)-installed

.PHONY: demo test test-libraries lint bench soak

# Takes DEMO_PORT and DEMO_SECONDS. MOP keeps the token out of its log, so the address is asked for here.
demo: export MOP_CONFIG = docs/examples/census/mop.toml
demo: $(VENV)/installed
	@$(BIN)/python -m mop run & mop=$$!; \
	trap 'kill $$mop; wait' INT TERM; \
	for try in $$(seq 40); do \
		sleep 0.5; \
		kill -0 $$mop 2>/dev/null || break; \
		number=$$($(BIN)/python -m mop call report run_number 2>/dev/null) || continue; \
		address=$$($(BIN)/python -m mop dashboard 2>/dev/null) || continue; \
		printf '\n    Open the dashboard: %s#/?run=census-%s\n\n' "$$address" "$$number"; \
		break; \
	done; \
	wait $$mop

# Compiled first, or with PYTHONDONTWRITEBYTECODE each of a thousand processes would compile MOP anew.
test: $(VENV)/dev-installed
	$(BIN)/python -m compileall -q mop worker_runtime ipc
	$(BIN)/python -m pytest -n $(TEST_PROCESSES) $(TESTS)

# With Celery, pandas, torch and the like, which take too long to install for every run of the tests.
# `[http]` is tested again, now on uvloop. These tests compute more than they wait, so more processes would gain nothing.
test-libraries: $(VENV)/libraries-installed
	$(BIN)/python -m pytest -n 3 tests/libraries tests/operations/test_http.py

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers were compiled when pip installed them; MOP's first turn should not pay for that either.
bench: $(BENCH_VENV)/installed $(if $(shell command -v npm),$(PM2))
	$(BENCH_VENV)/bin/python -m compileall -q mop worker_runtime ipc benchmarks
	$(BENCH_VENV)/bin/python -m benchmarks $(SUITES) $(if $(ROUNDS),--rounds $(ROUNDS))

# Ten minutes on each engine, from a random seed; or, say, make soak SEED=7 SECONDS=60 ENGINES=sqlite
soak: $(VENV)/dev-installed
	PYTHONPATH=tests $(BIN)/python -m soak $(if $(SEED),--seed $(SEED)) \
		$(if $(SECONDS),--seconds $(SECONDS)) $(if $(ENGINES),--engines $(ENGINES))

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/dev-installed: $(VENV)/installed requirements-dev.txt
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@

$(VENV)/libraries-installed: $(VENV)/dev-installed tests/libraries/requirements.txt
	$(BIN)/python -m pip install --quiet --requirement tests/libraries/requirements.txt
	touch $@

$(BENCH_VENV)/installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/python -m pip install --quiet --editable . --requirement benchmarks/requirements.txt
	touch $@

$(PM2): | $(BENCH_VENV)/installed
	npm install --prefix $(BENCH_VENV) --no-save --no-package-lock --ignore-scripts \
		--no-audit --no-fund --no-update-notifier pm2@$(PM2_VERSION)
	touch $@
