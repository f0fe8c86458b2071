PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test soak bench

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m pytest

soak: $(VENV)/.test
	DLPLUGINS_SOAK=1 DLPLUGINS_GRAPHS=100000 DLPLUGINS_KILLS=200 $(BIN)/python -m pytest \
		tests/robustness tests/machines/test_random_graphs.py tests/training/test_killed_runs.py \
		tests/ops/test_table.py tests/test_check_plugin.py

BENCHMARKS := wide predict dynamic scaling operations calls modes digits estimators memory processes

bench: $(VENV)/.bench
	@status=0; for module in benchmarks $(BENCHMARKS:%=benchmarks.%); do \
		$(BIN)/python -m $$module || status=1; done; exit $$status

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra, so that each is installed once, and again when the project changes.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
