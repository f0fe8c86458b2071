"""`while_loop` against Python's own loop, hand values and finite differences."""

import os
import signal
import threading

import numpy as np
import pytest

from dlplugins import (
    ArgumentError,
    BoundsError,
    DerivativeError,
    ShapeError,
    State,
    Weights,
    add_update,
    cond,
    create_shared_variable,
    fusible,
    grad,
    hessian,
    jvp,
    scan,
    stop_gradient,
    symbolic,
    vmap,
    while_loop,
)
from dlplugins.testing import check_gradients
from plugins_contrib import LearningRate
from tests.compiler.guards import guard_pages
from tests.helpers import context, natively
from tests.robustness.support import handling


def newton(a, max_steps=40):
    return while_loop(
        lambda x: abs(x * x - a) > 1e-9, lambda x: (x + a / x) / 2, a, max_steps=max_steps
    )


def test_a_root_and_its_derivatives(hp):
    a = hp.DoubleWeight(9.0)
    root = newton(a)
    found = hp.predict([root, grad(root, a), jvp(root, a, 1.0), hessian(root, a)])
    np.testing.assert_allclose(found, [3, 1 / 6, 1 / 6, -1 / 108], rtol=1e-6)
    root.train()
    assert a.data == pytest.approx(9 - 0.25 / 6)


def test_plain_values_are_computed_at_once():
    assert newton(2.0) == pytest.approx(2**0.5)
    assert while_loop(lambda n: n < 10, lambda n: n + 3, 0) == 12


def test_it_is_one_native_call_for_any_number_of_turns():
    hp = context()

    def collatz(n):
        step = lambda c: (cond(c[0] % 2 == 0, lambda: c[0] // 2, lambda: 3 * c[0] + 1), c[1] + 1)  # noqa: E731
        return while_loop(lambda c: c[0] != 1, step, (hp.constant(np.array(n)), 0))[1]

    with guard_pages(at_end=True):
        assert [natively(hp, collatz(n)) for n in (1, 6, 27, 837799)] == [0, 8, 111, 524]
    assert hp.executor.compilations == 1


def decay(x, matrix, max_steps=30):
    def step(carry):
        return {"x": np.tanh(carry["x"] @ matrix) * 0.7, "sum": carry["sum"] + carry["x"]}

    start = {"x": x, "sum": np.zeros(x.shape)}
    return while_loop(lambda c: (c["x"] ** 2).sum() > 1e-2, step, start, max_steps=max_steps)["sum"]


def test_trees_and_shared_values_meet_finite_differences():
    rng = np.random.default_rng(0)
    check_gradients(decay, rng.normal(size=(2, 3)), rng.normal(size=(3, 3)) / 2)


def test_the_machines_agree_on_gradients():
    rng, hp = np.random.default_rng(1), context(machine="numpy")
    x, matrix = (
        hp.NDArrayWeight(rng.normal(size=(5, 19))),
        hp.NDArrayWeight(rng.normal(size=(19, 19)) / 5),
    )
    layers = grad((decay(x, matrix) ** 2).sum(), [x, matrix])
    expected = hp.predict(layers)
    with guard_pages(at_end=True):
        for ours, theirs in zip(natively(hp, layers), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("max_steps", [0, 3, None])
def test_no_turn_leaves_the_carry(hp, max_steps):
    w = hp.DoubleWeight(5.0)
    out = while_loop(lambda x: x < 0, lambda x: x * w, w, max_steps=max_steps)
    assert hp.predict([out, jvp(out, w, 2.0)]) == [5, 2]
    assert max_steps is None or grad(out, w).predict() == 1


def test_running_out_of_steps_is_an_error_that_changes_nothing(hp):
    w = hp.DoubleWeight(2.0)
    power = lambda most: while_loop(lambda x: x < 10, lambda x: x * w, 1.0, max_steps=most)  # noqa: E731
    assert power(4).predict() == 16
    for run in (
        power(3).predict,
        power(3).train,
        grad(power(3), w).predict,
        jvp(power(3), w, 1.0).predict,
    ):
        with pytest.raises(BoundsError, match="`max_steps`, 3"):
            run()
    assert w.data == 2


def test_only_reverse_mode_needs_max_steps(hp):
    a = hp.DoubleWeight(9.0)
    root = newton(a, None)
    assert jvp(root, a, 1.0).predict() == pytest.approx(1 / 6)
    assert grad(stop_gradient(root) * a, a).predict() == pytest.approx(3)
    with pytest.raises(DerivativeError, match="max_steps"):
        root.train()


def test_a_failed_check_ends_the_loop(hp):
    table = hp.constant(np.ones(4))
    walk = while_loop(lambda at: table[at] > 0, lambda at: at + 1, 0)
    with pytest.raises(BoundsError, match="index 4"):
        walk.predict()


def test_each_turn_draws_anew_and_the_backward_pass_repeats_the_draws(hp):
    w = hp.DoubleWeight(1.0)

    def step(carry):
        return carry[0] + 1, carry[1] + w * hp.random.normal((1000,), dtype=float)

    _, total = while_loop(lambda c: c[0] < 25, step, (0, np.zeros(1000)), max_steps=25)
    value, slope = hp.predict([total, grad(total.sum(), w)])
    assert value.std() == pytest.approx(5, rel=0.1)
    assert slope == pytest.approx(value.sum())


def test_it_nests_with_itself_scan_and_vmap(hp):
    a = hp.NDArrayWeight([4.0, 100.0, 1.0])

    def shrunk(x):
        return while_loop(lambda y: y > 1.5, newton, x, max_steps=9)

    expected = [2**0.5, 100 ** (1 / 16), 1]
    slopes = [2**0.5 / 16, 100 ** (1 / 16) / 1600, 1]
    for out in (vmap(shrunk)(a), scan(lambda _, x: (None, shrunk(x)), None, a)[1]):
        found = hp.predict([out, grad(out.sum(), a), jvp(out, a, np.ones(3))])
        np.testing.assert_allclose(found, [expected, slopes, slopes], rtol=1e-6)


def test_rows_that_have_ended_cannot_fail(hp):
    table = hp.constant(np.arange(5.0))

    def total(start):
        step = lambda c: (c[0] + 1, c[1] + table[c[0]])  # noqa: E731
        return while_loop(lambda c: c[0] < 5, step, (start, 0.0), max_steps=5)[1]

    totals = vmap(total)(np.array([0, 3, 5]))
    assert totals.predict().tolist() == [10, 7, 0]
    assert grad(totals.sum(), table).predict().tolist() == [1, 1, 1, 2, 2]


def test_updates_and_state_follow_the_turns(machine):
    class Halving(Weights):
        class Weight(Weights.Weight):
            halvings = State(0)

        class Optimizer(Weights.Optimizer):
            @fusible
            def delta(self):
                def halve(delta):
                    self.weight.halvings = self.weight.halvings + 1
                    return delta / 2

                return while_loop(lambda delta: abs(delta) > 1, halve, super().delta())

    hp = context(LearningRate, Halving, learning_rate=1.0, machine=machine)
    w, turns = hp.DoubleWeight(0.0), create_shared_variable(0)
    for slope in (6.0, 0.5, 3.0):
        (slope * w).train()
    assert (w.data, w.halvings) == (-2, 5)

    def counted(x):
        add_update(turns, turns + 1)
        return x * 2

    double = symbolic(lambda x: while_loop(lambda x: x < 100, counted, x + 0 * w)).compile()
    assert (double(1.0), double(30.0), turns.get_value()) == (128, 120, 9)


@pytest.mark.parametrize("width", [1, 200])
def test_ctrl_c_stops_a_loop_that_never_ends(machine, width):
    hp = context(LearningRate, learning_rate=0.1, machine=machine)
    w = hp.NDArrayWeight(np.eye(width))

    def loss(end):
        count, x = while_loop(
            lambda c: c[0] != end, lambda c: (c[0] + 1, c[1] @ w), (0, np.eye(width))
        )
        return (stop_gradient(x) * w).sum() * (count - end)

    loss(np.array(3)).train()
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        loss(np.array(-1)).train()
    assert (loss(np.array(2)).train(), hp.step) == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((lambda x: x > 0, lambda x: x - 1, np.ones(2)), ShapeError, "one value"),
        ((np.any, lambda x: x[1:], np.ones(2)), ShapeError, "keep its shape"),
        ((np.any, lambda x: (x, x), np.ones(2)), ShapeError, "structure"),
        ((np.any, np.sin, 1.0, -1), ArgumentError, "max_steps"),
        ((np.any, np.sin, 1.0, 2.5), ArgumentError, "max_steps"),
    ],
)
def test_mistakes_are_named(arguments, error, text):
    with pytest.raises(error, match=text):
        while_loop(*arguments[:3], max_steps=arguments[3] if arguments[3:] else None)
