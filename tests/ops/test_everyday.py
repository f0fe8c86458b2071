"""What the table's smooth rows cannot show of quantiles, searching and the like."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from dlplugins import ArgumentError, DTypeError, ShapeError, UnsupportedError, grad
from dlplugins.ops.quantiles import _METHODS
from tests.helpers import context
from tests.ops.more_rows import merged
from tests.sizes.support import assert_shared

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("method", _METHODS)
def test_every_method_of_quantile(method):
    hp, q = context(machine="numpy"), np.arange(17) / 16
    for length in (1, 2, 5, 8):
        x = np.random.default_rng(length).normal(size=length)
        found = np.quantile(hp.constant(x), q, method=method).predict()
        np.testing.assert_allclose(found, np.quantile(x, q, method=method), 1e-13)


def test_medians_of_infinities_and_of_nothing(hp):
    x = hp.constant(np.array([[1, 2, INF], [INF, 1, INF], [-INF, NAN, 1]]))
    found = hp.predict([np.median(x, 1), np.median(x[:, ::2], 1), np.median(x[:, :0], 1)])
    np.testing.assert_array_equal(found, [[2, INF, NAN], [INF, INF, -INF], [NAN] * 3])


@pytest.mark.parametrize("repeats", [1, 9])
def test_searching_among_ties_infinities_and_nan(hp, repeats):
    values = np.array([-INF, 0, 1, 1, 2, INF, NAN])
    table = np.repeat(values, repeats)
    for side in ("left", "right"):
        found = np.searchsorted(table, hp.constant(values), side).predict()
        np.testing.assert_array_equal(found, np.searchsorted(table, values, side))
    assert not np.searchsorted(table[:0], hp.constant(values)).predict().any()


@pytest.mark.parametrize(
    "fp", [[1, 2, 4, 3, 7, 5], [INF, INF, 1, 2, -INF, 0], [0, 1, 2, NAN, 3, 4]]
)
def test_interp_at_knots_and_beside_infinities(hp, fp):
    x, xp = np.r_[np.arange(-1, 4.5, 0.5), INF, -INF, NAN], [0, 1, 2, 2, 3, 3]
    np.testing.assert_array_equal(np.interp(hp.constant(x), xp, fp).predict(), np.interp(x, xp, fp))


def test_assigned_extremes_keep_nan_and_share_among_ties(hp):
    at, values = [0, 0, 1, 1, 1, 2], np.array([NAN, 5, 2, 2, 1, 0])
    x, v = hp.constant(np.zeros(4)), hp.constant(values)
    with np.errstate(invalid="ignore"):
        expected = [merged(f, np.zeros(4), at, values) for f in (np.maximum, np.minimum)]
    np.testing.assert_array_equal(hp.predict([x.at[at].max(v), x.at[at].min(v)]), expected)
    of_x, of_v = hp.predict(grad(x.at[at].max(v)[1:].sum(), [x, v]))
    assert (of_x.tolist(), of_v.tolist()) == ([0, 0, 0.5, 1], [0, 0, 0.5, 0.5, 0, 0.5])


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda x: np.quantile(x, 0.5, weights=[1, 2]), UnsupportedError, "weights"),
        (lambda x: np.median(x, out=np.zeros(())), UnsupportedError, "out"),
        (lambda x: np.nanmean(x, where=True), UnsupportedError, "where"),
        (lambda x: np.nansum(x, initial=1), UnsupportedError, "initial"),
        (lambda x: np.nanmax(x, initial=1), UnsupportedError, "initial"),
        (lambda x: sliding_window_view(x, 1, writeable=True), UnsupportedError, "writeable"),
        (lambda x: sliding_window_view(x, 3), ShapeError, "does not fit"),
        (lambda x: np.quantile(x, 0.5, method="best"), ArgumentError, "hazen"),
        (lambda x: np.percentile(x, 101), ArgumentError, "from 0 to 100"),
        (lambda x: np.quantile([1, 2], x + 1), ArgumentError, "from 0 to 1"),
        (lambda x: np.nanargmax(x * NAN), ArgumentError, "all NaN"),
        (lambda x: np.searchsorted(x[None], 1), ShapeError, "vector"),
        (lambda x: np.interp(x, [0, 1], [1]), ShapeError, "one length"),
        (lambda x: np.cov(x, aweights=-x), ArgumentError, "aweights"),
        (lambda x: np.cov(x, fweights=[0.5, 1]), ArgumentError, "fweights"),
        (lambda x: np.convolve(x, []), ShapeError, "not empty"),
        (lambda x: np.meshgrid(x, indexing="yx"), ArgumentError, "indexing"),
        (lambda x: x.astype(int).at[0].max(0.5), DTypeError, "float64"),
    ],
)
def test_mistakes_are_named(hp, call, error, named):
    with pytest.raises(error, match=named):
        call(hp.constant(np.ones(2))).predict()


RAGGED = {
    "quantiles": lambda x: np.median(x) + np.nanquantile(x, [0.2, 0.7], 1).sum(),
    "nan": lambda x: np.nanstd(x, 1) + np.nanmax(x, 1),
    "interp": lambda x: np.interp(x[0], np.cumsum(x * x) / 20 - 1, x.ravel()),
    "cov": lambda x: np.corrcoef(x) + np.meshgrid(x[:, 0], x[:, 1])[0],
    "convolve": lambda x: np.convolve(x[0], x[:, 0], "same"),
    "windows": lambda x: sliding_window_view(x, 9, 1),
    "extremes": lambda x: x.at[(x[:, 0] > 0).astype(int)].max(x * x),
}


@pytest.mark.parametrize("name", RAGGED)
def test_one_compilation_serves_many_sizes(name):
    def build(hp):
        w = hp.DoubleWeight(1.0)
        return lambda rng, *shape: np.tanh(RAGGED[name](w * rng.normal(size=shape))).mean().train()

    assert_shared(build, [(3, 40), (5, 47), (4, 36), (6, 51), (7, 44)])
