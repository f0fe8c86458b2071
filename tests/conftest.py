import pytest

from dlplugins import Builtins, Factory
from plugins_contrib import LearningRate


@pytest.fixture(params=["numpy", "native"])
def machine(request):
    return request.param


@pytest.fixture
def hp(machine):
    """Plain gradient descent at a rate of 0.25, on each machine."""
    return Factory(Builtins, LearningRate).new(learning_rate=0.25, seed=0, machine=machine)
