import numpy as np
import pytest

from plugins_contrib import Adam, Momentum
from tests.helpers import context

START = np.array([1.0, -2.0, 0.5])
TARGETS = np.random.default_rng(0).normal(size=(20, 3))

ADAM = [{}, {"beta1": 0.5, "beta2": 0.9, "epsilon": 0.01, "weight_decay": 0.1}]
MOMENTUM = [{"momentum": 0.9}, {"momentum": 0.5, "nesterov": True, "weight_decay": 0.1}]


def ours(plugin, machine, options, dtype=np.float64):
    hp = context(plugin, learning_rate=0.05, machine=machine, **options)
    w = hp.NDArrayWeight(START.astype(dtype))
    for target in TARGETS:
        np.sum((w - target) ** 2).train()
    assert w.data.dtype == dtype
    return w.data


def adam(beta1=0.9, beta2=0.999, epsilon=1e-8, weight_decay=0.0):
    w, m, v = START, 0, 0
    for t, target in enumerate(TARGETS, 1):
        g = 2 * (w - target) + weight_decay * w
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
        w = w - 0.05 * (m / (1 - beta1**t)) / (np.sqrt(v / (1 - beta2**t)) + epsilon)
    return w


def heavy_ball(momentum, nesterov=False, weight_decay=0.0):
    w, velocity = START, 0
    for target in TARGETS:
        g = 2 * (w - target) + weight_decay * w
        velocity = momentum * velocity + g
        w = w - 0.05 * (g + momentum * velocity if nesterov else velocity)
    return w


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
@pytest.mark.parametrize(
    ("plugin", "reference", "options"),
    [(Adam, adam, each) for each in ADAM] + [(Momentum, heavy_ball, each) for each in MOMENTUM],
)
def test_twenty_steps_match_numpy(machine, plugin, reference, options, dtype, tolerance):
    actual = ours(plugin, machine, options, dtype)
    np.testing.assert_allclose(actual, reference(**options), rtol=0, atol=tolerance)


def test_bias_correction_counts_each_weights_own_updates(machine):
    hp = context(Adam, learning_rate=0.5, machine=machine)
    early, late = hp.DoubleWeight(0.0), hp.DoubleWeight(0.0)
    for _ in range(5):
        early.train()
    (early + late).train()
    assert (early.data, late.data, hp.step) == pytest.approx((-3, -0.5, 6))
