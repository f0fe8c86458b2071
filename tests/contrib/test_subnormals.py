"""A moment that decays reaches zero, and does not stay among the subnormal numbers."""

import numpy as np
import pytest

import plugins_contrib
from dlplugins import State, Weights, fusible, nn
from plugins_contrib import LearningRate
from tests.helpers import context, everything

QUICK = 0.6  # Over a half, so that rounding would keep the smallest number for ever.
OPTIMIZERS = {
    "Momentum": ["momentum"],
    "Adam": ["beta1", "beta2"],
    "AdaMax": ["beta1", "beta2"],
    "Adagrad": [],
    "RMSProp": ["beta2", "momentum"],
    "Lion": ["beta2"],
    "Sophia": ["sophia_beta1", "sophia_beta2"],
    "ScheduleFree": ["beta1", "beta2"],
    "Muon": ["muon_momentum"],
    "Shampoo": ["beta1", "beta2", "shampoo_beta"],
    "SOAP": ["beta1", "beta2"],
    "KFAC": ["beta1", "beta2"],
}


def has_subnormals(x):
    x = np.asarray(x)
    return x.dtype.kind == "f" and np.any((x != 0) & (abs(x) < np.finfo(x.dtype).smallest_normal))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_shipped_optimizers_leave_none(machine, name):
    decays = dict.fromkeys(OPTIMIZERS[name], QUICK)
    hp = context(getattr(plugins_contrib, name), learning_rate=0.01, machine=machine, **decays)
    model = hp.Dense(3, 2, bias=False)
    # The gradient of one row is subnormal, that of another has a subnormal square, and both then stop.
    first, later = np.float32([[1, 1e-20, 3e-38]]), np.float32([[1, 0, 0]])
    for x in [first, *[later] * 11]:
        nn.mse_loss(model(x), np.ones((1, 2), np.float32)).train()
        assert not [key for key, value in everything(hp, model).items() if has_subnormals(value)]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_all_other_values_are_kept(machine, dtype):
    normal = np.finfo(dtype).smallest_normal
    given = np.array([normal, -normal, normal / 2, -normal / 2, 1], dtype)

    class Keeping(Weights):
        class Weight(Weights.Weight):
            whole, in_place = State(), State(lambda weight: 2 * given)

            @fusible
            def backward(self, delta):
                self.whole = self.data * dtype(1)
                self.in_place *= dtype(0.5)

    w = context(LearningRate, Keeping, learning_rate=0.0, machine=machine).NDArrayWeight(given)
    w.sum().train()
    expected = given if dtype is np.float16 else given * dtype([1, 1, 0, 0, 1])
    np.testing.assert_array_equal(w.whole, expected, strict=True)
    np.testing.assert_array_equal(w.in_place, expected, strict=True)
    np.testing.assert_array_equal(w.data, given, strict=True)
