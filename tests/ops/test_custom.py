"""`@operation`, fused and opaque."""

import numpy as np
import pytest
import scipy.special

from dlplugins import DerivativeError, ShapeError, TracingError, explain, grad, jvp, operation, scan
from dlplugins.testing import check_gradients
from tests.robustness.support import ctrl_c_on_alarm, interrupt_after


@operation
def round_through(x):
    return np.round(x)


@round_through.backward
def _(delta, out, x):
    return delta


@operation(opaque=True)
def bessel(x):
    return scipy.special.i0(x)


@bessel.backward
def _(delta, out, x):
    return delta * scipy.special.i1(x)


def test_a_fused_operation_follows_its_backward_in_both_modes(hp):
    w = hp.NDArrayWeight([0.4, 1.6])
    out = round_through(w * 2)
    assert "Python" not in explain(out)
    assert jvp(out, w, [1.0, 3.0]).predict().tolist() == [2, 6]
    assert out.train().tolist() == [1, 3]
    np.testing.assert_allclose(w.data, [-0.1, 1.1])


def test_a_tuple_keeps_a_value_for_backward_and_keywords_reach_it(machine):
    @operation
    def scaled_exp(x, gain=1):
        return np.exp(x) * gain, np.exp(x)

    @scaled_exp.backward
    def _(delta, out, x, gain=1):
        return (delta[0] * gain + delta[1]) * out[1]

    check_gradients(lambda x: scaled_exp(x, gain=3)[0], [0.5, -1.0], machine=machine)


def test_keywords_of_different_types_are_different(hp):
    scaled = operation(lambda x, by: x * by)
    assert [scaled(hp.constant([1]), by=by).dtype for by in (1, 1.0)] == [np.int64, np.float64]


def test_a_fused_operation_never_goes_stale(hp):
    gain, x = 2, hp.DoubleWeight(1.0)
    scaled = operation(lambda x: x * gain)
    before = scaled(x).predict()
    gain = 5
    assert (before, scaled(x).predict()) == (2, 5)
    for body in (lambda y: y * x, lambda y: y * hp.learning_rate):
        with pytest.raises(TracingError, match="operand"):
            operation(body)(x)


def test_an_opaque_operation_trains_but_has_no_forward_mode(hp):
    w = hp.DoubleWeight(1.0)
    check_gradients(bessel, [0.5, 2.0], order=1, modes=["reverse"], machine=hp.machine)
    assert bessel(w).train() == scipy.special.i0(1.0)
    assert w.data == pytest.approx(1 - 0.25 * scipy.special.i1(1.0))
    for beyond in (lambda: jvp(bessel(w), w, 1.0), lambda: grad(grad(bessel(w), w), w)):
        with pytest.raises(DerivativeError, match="bessel"):
            beyond()


def test_an_opaque_operation_runs_once_a_run(hp):
    calls = []

    @operation(opaque=True)
    def noted(x):
        calls.append(x)
        return x

    noted.backward(lambda delta, out, x: delta)
    w = hp.DoubleWeight(1.0)
    loss = noted(w) ** 2
    loss.train()
    hp.predict([loss, grad(loss, w)])
    scan(lambda c, _: (noted(c + 1), None), w, length=2)[0].train()
    assert calls == [1, 0.5, 1.5, 2.5]


def test_result_says_what_an_opaque_operation_gives(hp):
    extremes = operation(opaque=True)(lambda x: (np.array([x.min(), x.max()]), x.argmax()))
    w = hp.NDArrayWeight([3.0, 9.0, 1.0])
    with pytest.raises(ShapeError, match="result"):
        extremes(w).predict()
    extremes.result(lambda x: ((2,), ((), int)))
    both, where = hp.predict(extremes(w))
    assert (both.tolist(), where) == ([1, 9], 1)
    with pytest.raises(DerivativeError, match="backward"):
        extremes(w)[0].train()


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_in_an_opaque_operation_reaches_the_caller_and_changes_nothing(hp, error):
    @operation(opaque=True)
    def failing(x):
        raise error

    failing.backward(lambda delta, out, x: delta)
    w = hp.DoubleWeight(1.0)
    with pytest.raises(error):
        failing(w).train()
    assert (w.data, hp.step) == (1, 0)


def test_an_opaque_operation_may_run_itself(hp):
    @operation(opaque=True)
    def below(n):
        return factorial(n - 1) if n > 1 else 1.0

    def factorial(n):
        layer = hp.constant(np.full(9, n)) + 0
        return (layer * below(layer[0])).mean().predict()

    assert factorial(5.0) == 120


def test_a_wrong_backward_is_named(hp):
    product = operation(lambda a, b: a * b)
    w = hp.NDArrayWeight([1.0, 2.0])
    product.backward(lambda delta, out, a, b: delta)
    with pytest.raises(DerivativeError, match="each of its 2"):
        product(w, w).train()
    product.backward(lambda delta, out, a, b: (np.ones(3), None))
    with pytest.raises(ShapeError, match=r"\(3,\)"):
        product(w, w).train()


def test_ctrl_c_is_never_lost_between_callbacks(hp):
    same = operation(opaque=True)(lambda x: x)
    w = hp.NDArrayWeight(np.ones(100_000))
    layer = same(np.sin(same(np.sin(w)))).sum()
    layer.predict()
    with ctrl_c_on_alarm():
        for delay in np.random.default_rng(0).uniform(1e-4, 3e-3, 40):
            interrupt_after(delay, layer.predict)
    assert layer.predict() == pytest.approx(100_000 * np.sin(np.sin(1)))
