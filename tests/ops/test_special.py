"""The interpreter's `erf`, against the C library's."""

import math

import numpy as np
import pytest

from dlplugins import nn

each_dtype = pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])


@each_dtype
def test_erf_is_within_a_few_ulps(dtype):
    small = np.geomspace(float(np.finfo(dtype).tiny), 1, 3000)
    x = np.r_[np.linspace(-7, 7, 40_001), small, -small].astype(dtype)
    found, exact = nn.erf(x), np.array(list(map(math.erf, x.tolist())))
    assert found.dtype == dtype
    assert np.max(np.abs(found - exact) / np.spacing(np.abs(exact).astype(dtype))) <= 3


@each_dtype
def test_erf_of_special_values(dtype):
    found = nn.erf(np.array([np.nan, np.inf, -np.inf, np.finfo(dtype).max, 0.0, -0.0], dtype))
    np.testing.assert_array_equal(found, [np.nan, 1, -1, 1, 0, 0])
    assert np.signbit(found[-2:]).tolist() == [False, True]


@pytest.mark.parametrize("x", [np.float64(0.5), np.ones((0, 3)), np.arange(6.0).reshape(2, 3).T])
def test_erf_keeps_any_shape_and_order(x):
    np.testing.assert_allclose(nn.erf(x), np.vectorize(math.erf, [float])(x), 1e-15, strict=True)
