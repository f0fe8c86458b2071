PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= auto
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --maxprocesses 4

.PHONY: demo test test-peers test-hub soak graphs-0 graphs-1 sanitize bench

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

# A file stays on one worker, since the tests of MPI share a job.
test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PYTEST) --dist loadfile --no-loadscope-reorder

# Each test that runs PyTorch has "torch" in its name.
test-peers: $(VENV)/.peers
	$(BIN)/python -m pytest -p tests.references.no_skips -k torch -m "not cuda"

# With the notebook that `make test` leaves out. Here an unreachable hub is a failure.
test-hub: $(VENV)/.test
	DLPLUGINS_HUB=1 $(BIN)/python -m pytest -p tests.references.no_skips tests/test_docs.py \
		tests/test_examples.py tests/test_notebooks.py -k "fine_tuning or pretrained or README"

soak: $(VENV)/.test
	DLPLUGINS_SOAK=1 DLPLUGINS_KILLS=200 $(PYTEST) --dist worksteal tests/robustness \
		tests/training/test_killed_runs.py tests/ops/test_table.py tests/test_check_plugin.py
	DLPLUGINS_STACKS=300 DLPLUGINS_ROUTES=2000 $(PYTEST) --dist worksteal \
		tests/contrib/test_random_stacks.py tests/symbolic/test_guards.py
	$(MAKE) --jobs 2 graphs-0 graphs-1

# Workers cannot share one test, so each half of the random graphs has a seed of its own.
graphs-0 graphs-1: graphs-%: $(VENV)/.test
	DLPLUGINS_GRAPHS=50000 DLPLUGINS_SEED=$$((2 * $${DLPLUGINS_SEED:-0} + $*)) \
		$(BIN)/python -m pytest tests/compiler/test_random_graphs.py -k values_and_gradients
	DLPLUGINS_GRAPHS=25000 DLPLUGINS_SEED=$$((2 * $${DLPLUGINS_SEED:-0} + $*)) \
		$(BIN)/python -m pytest tests/compiler/test_random_graphs.py -k sizes_that_vary

SANITIZED := tests/ops tests/cuda/test_random_graphs.py \
	tests/cuda/test_training.py::test_models_train_as_the_interpreter_has_them

sanitize: $(VENV)/.test $(VENV)/.cuda
	for tool in memcheck racecheck synccheck; do DLPLUGINS_SANITIZED=1 compute-sanitizer --tool $$tool \
		--error-exitcode 1 $(BIN)/python -m pytest -m cuda $(SANITIZED) || exit; done

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks all

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra, so that each is installed once, and again when the project changes.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
