"""Winograd's rounding and its edges, and the memory of a transposed convolution."""

import numpy as np
import pytest

from dlplugins import grad, nn, vjp
from tests.compiler.kernels import paths_taken, plan_of, winograd_if
from tests.helpers import context, natively
from tests.nn import formulas

REGIMES = {"winograd by tiles": (2, 64, 22, 21), "winograd by outputs": (2, 64, 9, 10)}
each_regime = pytest.mark.parametrize("regime", REGIMES)


def arrays_for(shape):
    """An image as it is after a ReLU, a kernel, and a delta."""
    rng = np.random.default_rng(0)
    made = rng.normal(size=shape).clip(0), rng.normal(size=(64, 64, 3, 3)), rng.normal(size=shape)
    return [x.astype(np.float32) for x in made]


def convolved(hp, *arrays):
    x, kernel, delta = map(hp.constant, arrays)
    out = nn.conv2d(x, kernel, padding=1)
    return [out, *vjp(out, [x, kernel], delta)]


@each_regime
def test_winograd_rounds_little_more_than_the_direct_kernel(regime):
    arrays, hp = arrays_for(REGIMES[regime]), context(machine="numpy")
    exact = hp.predict(convolved(hp, *(x.astype(float) for x in arrays)))

    def errors(by_winograd):
        hp = context()
        with winograd_if(by_winograd), paths_taken() as taken:
            found = natively(hp, convolved(hp, *arrays))
        assert ({regime, "winograd of the kernel"} <= taken) == by_winograd
        return np.array([np.std(a - b) / np.std(b) for a, b in zip(found, exact, strict=True)])

    ours, direct = errors(True), errors(False)
    assert np.all(ours < 12 * np.finfo(np.float32).eps), ours
    assert np.all(ours < 6 * direct), ours / direct


@each_regime
def test_winograd_spreads_no_nan_or_infinity_and_makes_none(regime):
    hp, reference = context(machine="native"), context(machine="numpy")
    with winograd_if(True), paths_taken() as taken:
        for at, value in [(0, np.nan), (0, np.inf), (1, np.nan), (2, -np.inf), (2, np.nan)]:
            arrays = arrays_for(REGIMES[regime])
            arrays[at][1, 2, 1, 1] = value
            found, expected = (each.predict(convolved(each, *arrays)) for each in (hp, reference))
            for ours, theirs in zip(found, expected, strict=True):
                assert np.isfinite(ours).mean() > 0.5
                np.testing.assert_allclose(ours, theirs, atol=2e-3)
    assert regime in taken


def test_upsampling_21_channels_32_times_takes_little_memory():
    hp = context()
    x, kernel = (hp.constant(np.zeros(n, np.float32)) for n in [(1, 21, 8, 8), (21, 21, 64, 64)])
    out = nn.conv_transpose2d(x, kernel, stride=32, padding=16)
    assert out.shape == (1, 21, 256, 256)
    plan = plan_of([out, *grad((out * out).sum(), [x, kernel])])
    assert plan.memory.arena_bytes < 64 << 20
    assert plan.work < 2 * 3 * x.size * 21 * 64 * 64


def test_upsampling_8_times_stamps_the_kernel(machine):
    rng, hp = np.random.default_rng(0), context(machine=machine)
    x, kernel = rng.normal(size=(1, 5, 3, 4)), rng.normal(size=(5, 3, 16, 16))
    found = nn.conv_transpose2d(hp.constant(x), kernel, stride=8, padding=4).predict()
    expected = formulas.conv_transpose2d(x, kernel, 8)[:, :, 4:-4, 4:-4]
    np.testing.assert_allclose(found, expected, atol=1e-12)
