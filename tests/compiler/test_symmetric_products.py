"""`x @ x.T` computes one triangle."""

import numpy as np
import pytest

from dlplugins.backends.cpu import schedule
from tests.helpers import context, natively


@pytest.mark.parametrize(
    ("side", "dtype", "is_turned"), [(128, "f4", False), (203, "f4", True), (70, "f8", False)]
)
def test_one_triangle_gives_the_whole(monkeypatch, side, dtype, is_turned):
    rng, hp = np.random.default_rng(0), context(machine="numpy", dtype=dtype)
    data, other = rng.normal(size=(side, 99)).astype(dtype), rng.normal(size=(side, side))
    x = hp.constant(data.T.copy()).T if is_turned else hp.constant(data)
    made, kernel_for = [], schedule.symmetric_kernel

    def watched(stage, whole, target, is_invariant):
        made.append(kernel_for(stage, whole, target._replace(threads=1), lambda _: False))
        return made[-1]

    monkeypatch.setattr(schedule, "symmetric_kernel", watched)
    product = x @ x.T
    lopsided = np.tanh(product / 9 + other.astype(dtype)) * np.arange(side, dtype=dtype)
    found = natively(hp, [product, lopsided])
    assert any(made)
    expected = data.astype(float) @ data.T
    tolerance = 1e4 * np.finfo(dtype).eps
    np.testing.assert_allclose(found[0], expected, atol=tolerance)
    np.testing.assert_allclose(
        found[1], np.tanh(expected / 9 + other) * range(side), atol=tolerance
    )
    assert np.array_equal(found[0], found[0].T)
