PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= auto
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --maxprocesses 4

.PHONY: demo test lint test-peers test-hub test-arm test-windows soak graphs-0 graphs-1 sanitize bench

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

# A file stays on one worker, since the tests of MPI share a job.
test: lint
	$(PYTEST) --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.test $(VENV)/stubs/numpy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=$(VENV)/stubs $(BIN)/mypy
	$(BIN)/lint-imports

# Every Python checks types against the last NumPy for 3.11. With 2.6's, mypy takes many minutes.
$(VENV)/stubs/numpy: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--target $(@D) "numpy==2.4.*"

# Each test that runs PyTorch has "torch" in its name.
test-peers: $(VENV)/.peers
	$(BIN)/python -m pytest -p tests.references.no_skips -k torch -m "not cuda"

# With the notebook that `make test` leaves out. Here an unreachable hub is a failure.
test-hub: $(VENV)/.test
	DLPLUGINS_HUB=1 $(BIN)/python -m pytest -p tests.references.no_skips tests/test_docs.py \
		tests/test_examples.py tests/test_notebooks.py -k "fine_tuning or pretrained or README"

# Other systems, emulated on x86 Linux. `TESTS` takes any arguments of pytest in place of these.
TESTS ?= tests/ops/test_table.py tests/compiler/test_random_graphs.py \
	tests/compiler/test_machines.py tests/compiler/test_disk_cache.py \
	tests/robustness/test_concurrency.py tests/training/test_resuming.py \
	tests/training/test_replacing.py tests/training/test_killed_runs.py
QEMU_CPU ?= neoverse-n1
EMULATED ?= .emulated
ARM := $(abspath $(EMULATED))/arm
WINDOWS := $(abspath $(EMULATED))/windows
test-arm test-windows: export PYTHONDONTWRITEBYTECODE :=
test-arm test-windows: export PYTHONPYCACHEPREFIX := $(abspath $(EMULATED))/bytecode

# QEMU aborts if a process with threads forks, and the child starts one.
test-arm: $(ARM)/.packages
	env -u OPENBLAS_CORETYPE QEMU_CPU=$(QEMU_CPU) PYTHONPATH=$(CURDIR) \
		$(ARM)/bin/emulated -m pytest -m "not cuda" $(TESTS) \
		--deselect "tests/robustness/test_concurrency.py::test_a_pool_trains_as_its_parent_did[fork]"

# Wine's own C runtime lacks functions that NumPy calls, and Python cannot print to a file there.
WINE := WINEPREFIX=$(WINDOWS)/wine WINEDEBUG=-all \
	WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winedbg.exe=" wine
test-windows: SHELL := bash -o pipefail
test-windows: $(WINDOWS)/.packages
	PYTHONPATH=Z:$(CURDIR) PYTHONPYCACHEPREFIX=Z:$$PYTHONPYCACHEPREFIX \
		$(WINE) $(WINDOWS)/python.exe -m pytest -m "not cuda" $(TESTS) </dev/null 2>&1 | cat

CREATE := micromamba create --quiet --yes --override-channels --channel conda-forge
# Into the folder $(1), with pip's further arguments $(2): our dependencies and entry points.
# pip reads their markers for this system, so those that only Windows needs are named.
define install_wheels
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --no-compile \
		--upgrade --only-binary :all: --target $(1) $(2) \
		. colorama hypothesis joblib ml_dtypes mpmath psutil pytest
	rm -r $(1)/dlplugins $(1)/plugins_contrib
endef

# `emulated` passes for the interpreter, so that the processes which tests start are emulated too.
$(ARM)/bin/emulated:
	$(CREATE) --prefix $(ARM)-qemu qemu-execve-aarch64
	CONDA_OVERRIDE_GLIBC=2.28 $(CREATE) --prefix $(ARM) --platform linux-aarch64 \
		python=3.12 sysroot_linux-aarch64=2.28 libstdcxx
	printf '#!/bin/sh\nexec %s -L %s -0 "$$0" %s "$$@"\n' $(ARM)-qemu/bin/qemu-execve-aarch64 \
		$(ARM)/aarch64-conda-linux-gnu/sysroot $(ARM)/bin/python3.12 >$@
	chmod +x $@

$(ARM)/.packages: pyproject.toml $(ARM)/bin/emulated
	$(call install_wheels,$(ARM)/lib/python3.12/site-packages,safetensors --python-version 3.12 \
		$(foreach glibc,_2_28 _2_27 _2_17 2014,--platform manylinux$(glibc)_aarch64))
	touch $@

# From 3.12, Python's `platform` makes a WMI query that Debian's Wine lacks.
$(WINDOWS)/python.exe:
	$(CREATE) --prefix $(WINDOWS) --platform win-64 python=3.11

# A later safetensors needs a library that Debian's Wine lacks.
$(WINDOWS)/.packages: pyproject.toml | $(WINDOWS)/python.exe
	command -v wine || { apt-get update && apt-get install --yes --no-install-recommends wine wine64; }
	$(WINE) winecfg -v win10
	$(call install_wheels,$(WINDOWS)/Lib/site-packages,safetensors==0.4.3 \
		--python-version 3.11 --platform win_amd64)
	touch $@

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
