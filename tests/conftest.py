import os
from contextlib import nullcontext

import pytest

from dlplugins import Builtins, Factory
from plugins_contrib import LearningRate
from tests.cuda.support import cuda_everywhere, why_no_gpu

# Tests change the compiler's thresholds, which the keys of the cache on disk know nothing of.
os.environ["DLPLUGINS_CACHE_DIR"] = ""

# Tests written for every machine include graphs that only the interpreter runs.
ANNOUNCED = pytest.mark.filterwarnings("ignore:A graph runs on the CPU")
CUDA = pytest.param("cuda", marks=[pytest.mark.cuda, ANNOUNCED])


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and (reason := why_no_gpu()):
        pytest.skip(reason)


@pytest.fixture(params=["numpy", "native", CUDA])
def machine(request):
    """The value for `hp.machine`. On the GPU it is "native", with `Cuda` in every context."""
    with cuda_everywhere() if request.param == "cuda" else nullcontext():
        yield "numpy" if request.param == "numpy" else "native"


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """Where native code runs."""
    with cuda_everywhere() if request.param == "cuda" else nullcontext():
        yield request.param


@pytest.fixture
def hp(machine):
    """Plain gradient descent at a rate of 0.25, on each machine."""
    return Factory(Builtins, LearningRate).new(learning_rate=0.25, seed=0, machine=machine)
