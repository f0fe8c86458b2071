"""Small inputs on which derivatives or stability are easily got wrong."""

import math

import numpy as np
import pytest

from dlplugins import (
    ArgumentError,
    NonFiniteError,
    ShapeError,
    UnsupportedError,
    grad,
    hessian,
    jacobian,
    nn,
)

INF = math.inf

GRADIENTS = {
    "repeated indices": (lambda x: x[[2, 0, 2, 2]] * [1, 2, 3, 4], [1, 1, 1], [2, 0, 8]),
    "shared node": (lambda x: (h := x * x) * h + h, 3, 114),
    "tied max": (np.max, [4, 1, 4], [0.5, 0, 0.5]),
    "tied maximum": (lambda a: np.maximum(a, a), 2, 1),
    "relu at zero": (nn.relu, [-1, 0, 1], [0, 0, 1]),
    "branch not taken": (lambda x: np.where(x > 0, 1.0 * np.sqrt(x), 0), [-1, 4], [0, 0.25]),
    "logarithm not taken": (lambda x: np.where(x > 0, x * np.log(x), 0), [0, 1], [0, 1]),
    "abs at zero": (abs, 0, 0),
    "norm at zero": (np.linalg.norm, [0, 0], [0, 0]),
    "std of a constant": (np.std, [2, 2], [0, 0]),
    "hypot at zero": (lambda x: np.hypot(x, x), 0, 0),
    "zero in a product": (np.prod, [5, 0, 4], [0, 20, 0]),
    "two zeros in a product": (np.prod, [0, 0, 4], [0, 0, 0]),
    "zero in a running product": (np.cumprod, [2, 0, 3], [1, 8, 0]),
    "bounds of a clip": (lambda x: np.clip(x, 2, 5), [1, 2, 3, 5, 6], [0, 1, 1, 1, 0]),
    "singular determinant": (np.linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
    "overwritten twice": (lambda x: np.zeros_like(x).at[[0, 0]].set(x), [1, 2], [0, 1]),
    "saturated sigmoid": (nn.sigmoid, [-200, 0, 200], [0, 0.25, 0]),
    "saturated softplus": (nn.softplus, [-800, 0, 800], [0, 0.5, 1]),
    "masked logsumexp": (nn.logsumexp, [-INF] * 3, [0, 0, 0]),
    "masked softmax": (lambda x: nn.softmax(x) * [1, 2], [-INF] * 2, [0, 0]),
    "masked logit": (lambda x: nn.cross_entropy(x, 0), [1, -INF, 1], [-0.5, 0, 0.5]),
    "masked logaddexp": (lambda x: np.logaddexp(x[0], x[1]), [-INF, -INF], [0, 0]),
}

VALUES = {
    "log sigmoid": (lambda x: np.log(nn.sigmoid(x)), [-800, 800], [-800, 0]),
    "log of 1 - sigmoid": (lambda x: np.log(1 - nn.sigmoid(x)), [-800, 800], [0, -800]),
    "log softmax": (lambda x: np.log(nn.softmax(x)), [-800, 800], [-1600, 0]),
    "log of 1 + exp": (lambda x: np.log(1 + np.exp(x)), [-800, 800], [0, 800]),
    "log1p exp": (lambda x: np.log1p(np.exp(x)), [-800, 800], [0, 800]),
    "log sum exp": (lambda x: np.log(np.exp(x).sum()), [-800, 800], 800),
    "log of x + 1": (lambda x: np.log(x + 1), [1e-20], [1e-20]),
    "exp less 1": (lambda x: np.exp(x) - 1, [1e-20], [1e-20]),
    "masked logsumexp": (nn.logsumexp, [-INF] * 3, -INF),
    "masked softmax": (nn.softmax, [-INF] * 2, [0, 0]),
    "masked logit": (lambda x: nn.cross_entropy(x, 0), [1, -INF, 1], math.log(2)),
    "x - x": (lambda x: np.isnan(x - x), [INF, 2], [True, False]),
    "0 * x": (lambda x: 0 * x, [INF], [math.nan]),
    "relu of NaN": (nn.relu, [math.nan], [math.nan]),
    "max with NaN": (np.max, [1, math.nan, *range(40)], math.nan),
    "argmax with NaN": (np.argmax, [1, math.nan, 9], 1),
}


@pytest.fixture(params=[np.float32, np.float64])
def weight(hp, request):
    return lambda data: hp.NDArrayWeight(np.array(data, request.param))


@pytest.mark.parametrize("case", GRADIENTS)
def test_gradients_in_both_modes(weight, case):
    function, at, expected = GRADIENTS[case]
    x = weight(at)
    cost = function(x).sum()
    for derivative in (grad(cost, x), jacobian(cost, x, mode="forward")):
        np.testing.assert_allclose(derivative.predict(), expected, atol=1e-5)


@pytest.mark.parametrize("case", VALUES)
def test_values(weight, case):
    function, at, expected = VALUES[case]
    np.testing.assert_allclose(function(weight(at)).predict(), expected, rtol=1e-6)


def test_a_branch_not_taken_leaks_nothing_into_a_factor(hp):
    x, w = hp.NDArrayWeight([-1.0, 4.0]), hp.DoubleWeight(1.0)
    assert grad(np.sum(np.where(x > 0, w * np.sqrt(x), 0)), w).predict() == 2


def test_powers_at_zero(hp):
    x = hp.DoubleWeight(0.0)
    first = grad(x**0 + x**1 + x**2, x)
    second = grad(first, x)
    assert hp.predict([first, second, grad(second, x)]) == [1, 2, 0]


@pytest.mark.parametrize(
    "at", [[[1, 2], [2, 4]], [[0, 0], [0, 0]], np.outer([0.1, 0.7], [0.3, 0.9])]
)
def test_the_hessian_of_a_singular_determinant(weight, at):
    a = weight(at)
    found = hessian(np.linalg.det(a), a).predict().reshape(4, 4)
    np.testing.assert_allclose(found, np.fliplr(np.diag([1, -1, -1, 1])), atol=1e-5)


def test_diamonds_take_linear_time(hp):
    y = x = hp.DoubleWeight(1.0)
    for _ in range(100):
        y = (y + y) / 2
    assert grad(y, x).predict() == 1


def test_depth_needs_no_recursion(hp):
    y = x = hp.DoubleWeight(1.0)
    for _ in range(100_000):
        y = y + 1
    assert (y.train(), x.data, grad(y, x).predict()) == (100_001, 0.75, 1)


def test_a_delta_has_the_shape_and_dtype_of_its_weight(hp):
    w = hp.NDArrayWeight(np.ones((3, 1), np.float32))
    delta = grad((w * np.ones((2, 3, 4))).sum(), w).predict()
    assert (delta.dtype, delta.tolist()) == (np.float32, [[8]] * 3)


def test_long_sums_do_not_drift(hp):
    x = hp.constant(np.full((10**6, 2), 0.1, np.float32))
    for total in (x.sum(0), x.mean(0) * 10**6, x.cumsum(0)[-1], x.sum() / 2):
        np.testing.assert_allclose(total.predict(), 100_000, rtol=1e-5)


def test_a_loss_never_broadcasts(hp):
    with pytest.raises(ShapeError, match=r"\(2, 1\) and \(2,\)"):
        nn.mse_loss(hp.constant([[2], [6]]), [2, 6])


def test_a_nan_delta_under_a_finite_value_changes_nothing(hp):
    w = hp.NDArrayWeight(np.zeros(2))
    with pytest.raises(NonFiniteError, match="derivative of `sqrt`"):
        np.sqrt(np.sum(w * w)).train()
    assert (w.data.tolist(), hp.step) == ([0, 0], 0)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (np.unique, "unique"),
        (lambda x: np.sum(x, where=True), "where"),
        (lambda x: x.max(initial=0), "initial"),
        (lambda x: np.std(x, where=True), "where"),
        (lambda x: np.exp(x, where=True), "where"),
        (lambda x: np.exp(x, out=np.zeros(2)), "out="),
        (np.add.reduce, "reduce"),
        (lambda x: np.pad(x, 1, "mean"), "mean"),
        (lambda x: np.linalg.norm(np.outer(x, x), 3), "ord=3"),
        (lambda x: x[x > 0], "np.where"),
        (lambda x: x.var(dtype=int), "dtype"),
        (lambda x: np.pad(x, {0: 1}), "dict"),
        (lambda x: x.sort(), "np.sort"),
    ],
)
def test_what_is_unsupported_is_named(hp, call, named):
    with pytest.raises(UnsupportedError, match=named):
        call(hp.NDArrayWeight([1.0, 2.0]))


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda x: np.var(x, ddof=1, correction=0), ArgumentError, "not both"),
        (lambda x: np.clip(x, 0, 1, min=0.5), ArgumentError, "not both"),
        (lambda x: np.pad(x, 1, "edge", constant_values=3), ArgumentError, "constant_values"),
        (lambda x: np.vecdot(x, x[:1]), ShapeError, "last axes"),
    ],
)
def test_what_numpy_refuses_is_refused(hp, call, error, named):
    with pytest.raises(error, match=named):
        call(hp.NDArrayWeight([1.0, 2.0]))
