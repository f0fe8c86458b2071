"""Writes to `State`, and checks that can fail, follow the branch taken and the turns of a loop."""

import numpy as np
import pytest

from dlplugins import (
    DerivativeError,
    NonFiniteError,
    State,
    TracingError,
    Weights,
    cond,
    explain,
    fusible,
    grad,
    nn,
    only_if,
    operation,
    scan,
    stop_gradient,
)
from plugins_contrib import Adam, LearningRate, Momentum
from tests.helpers import context

each_mark = pytest.mark.parametrize(
    "mark", [fusible, lambda method: method], ids=["fused", "python"]
)


def weight_under(act, machine, mark=fusible, *plugins):
    """A weight whose optimizer calls `act(weight, step, delta)`."""

    class Acting(Weights):
        class Weight:
            count = State(0)
            total = State()
            matrix = State(np.zeros((2, 2)))

        class Optimizer:
            @mark
            def delta(self):
                result = act(self.weight, self.hp.step, super().delta)
                return super().delta() if result is None else result

    hp = context(*plugins or [LearningRate], Acting, learning_rate=1.0, machine=machine)
    return hp.NDArrayWeight([0.0, 0.0])


def take(w, steps):
    for _ in range(steps):
        w.sum().train()
    return w


def raised(weight, by=1):
    weight.count = weight.count + by


@each_mark
def test_a_write_follows_the_branch_taken(machine, mark):
    def act(w, t, delta):
        cond(t % 10 == 0, lambda: raised(w), lambda: None)

    count = take(weight_under(act, machine, mark), 20).count
    assert (count, type(count)) == (2, int)


@each_mark
def test_each_side_starts_from_the_same_state_and_may_write_in_place(machine, mark):
    def act(w, t, delta):
        def add():
            w.total += 10.0
            cond(t > 1, lambda: raised(w, 100), lambda: raised(w))

        def halve():
            w.total = w.total / 2

        cond(t % 2 == 0, add, halve)

    w = take(weight_under(act, machine, mark), 4)
    assert (w.count, w.total.tolist()) == (101, [7.5, 7.5])


@each_mark
def test_a_write_follows_the_turns_of_a_loop(machine, mark):
    def act(w, t, delta):
        def turn(carry, x):
            raised(w)
            w.total += x * w.count
            only_if(x > 1, lambda: raised(w, 10))
            return carry, w.count

        _, counts = scan(turn, None, np.array([1.0, 2.0, 3.0]))
        scan(lambda carry, _: (raised(w, 1000), None), None, length=0)
        return delta() * counts.sum()

    w = take(weight_under(act, machine, mark), 2)
    # The counts as they are read: 1, 2, 13, and then 24, 25, 36.
    assert (w.count, w.total.tolist()) == (46, [44 + 182] * 2)
    assert w.data.tolist() == [-(1 + 12 + 23) - (24 + 35 + 46)] * 2


@each_mark
def test_each_turn_of_a_loop_in_an_update_draws_anew(machine, mark):
    def act(w, t, delta):
        w.total = scan(lambda _, x: (None, w.hp.random.normal((), dtype=float)), None, length=2)[1]

    first, second = take(weight_under(act, machine, mark), 1).total
    assert first != second


@pytest.mark.parametrize(
    "branch",
    [only_if, lambda test, action: cond(test, action, lambda: None)],
    ids=["only_if", "cond"],
)
def test_an_action_not_taken_neither_fails_nor_runs(machine, branch):
    calls = []
    noted = operation(opaque=True)(lambda x: calls.append(None) or x)

    def act(w, t, delta):
        def refresh():
            w.matrix = np.linalg.inv(noted(w.matrix))

        branch(t >= 12, refresh)

    w = take(weight_under(act, machine), 12)
    assert (w.data.tolist(), calls) == ([-12, -12], [])
    with pytest.raises(np.linalg.LinAlgError):
        take(w, 1)


def test_a_cheap_action_stays_fused_and_a_costly_one_is_a_branch():
    def kernels(work):
        def act(w, t, delta):
            only_if(t > 3, lambda: setattr(w, "matrix", work(w.matrix)))

        return explain(weight_under(act, "native").sum())

    assert "branch" not in kernels(lambda m: m + 1)
    assert "branch" in kernels(lambda m: m @ m)


def test_an_index_out_of_range_fails_only_on_the_side_taken(machine):
    def act(w, t, delta):
        only_if(t < 2, lambda: raised(w, np.take(w.count * 0 + np.array([3, 4]), t)))

    assert take(weight_under(act, machine), 12).count == 7


def test_a_plain_test_spares_the_other_side(hp):
    singular = np.zeros((2, 2))
    assert cond(False, lambda: np.linalg.inv(singular), lambda: singular + 1).sum() == 4


def test_both_sides_may_call_the_optimizer_within(machine):
    def act(w, t, delta):
        return cond(t % 2 == 0, delta, lambda: 2 * delta())

    w = take(weight_under(act, machine, fusible, Momentum), 3)
    assert w.momentum_buffer == pytest.approx([2.71, 2.71])
    assert w.data == pytest.approx([-(1 + 2 * 1.9 + 2.71)] * 2)


def assigning(w, t, delta):
    scale = 1.0

    def halve():
        nonlocal scale
        scale = 0.5

    only_if(t > 3, halve)
    return delta() * scale


def leaking(w, t, delta):
    found = [delta()]
    only_if(t > 3, lambda: found.append(found[0] * 2))
    return found[-1]


def reshaping(w, t, delta):
    only_if(t > 3, lambda: setattr(w, "total", np.zeros(5)))


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (assigning, "variable `scale`"),
        (leaking, "used outside it"),
        (reshaping, "shape of the State `total`"),
        (lambda w, t, delta: only_if(t > 3, delta), "within a branch"),
    ],
)
def test_what_cannot_follow_a_branch_is_refused(machine, act, message):
    w = weight_under(act, machine, fusible, Momentum)
    with pytest.raises(TracingError, match=message):
        take(w, 1)
    assert not w.data.any()


class Tally(nn.Model):
    hits = State(0)


def test_outside_a_step_a_write_follows_a_plain_test_and_refuses_a_layers(hp):
    model = Tally()

    def hit():
        model.hits += 1

    for flag in (True, False, False):
        cond(flag, hit, lambda: None)
    scan(lambda carry, x: (hit(), None), None, np.arange(3))
    assert model.hits == 4
    with pytest.raises(TracingError, match="the State `hits`"):
        cond(hp.DoubleWeight(1.0) > 0, hit, lambda: None)
    assert model.hits == 4


def test_a_derivative_within_a_scan_is_whole_or_refused(hp):
    w, xs = hp.DoubleWeight(2.0), np.array([1.0, 3.0])

    def slopes(items, start=1.0, hold=lambda x: x, grow=lambda c: c):
        return scan(lambda c, x: (grow(c), grad(hold(x) * hold(c) * w, w)), start, items)[1]

    def nested():
        return scan(lambda _, row: (None, slopes(row)), None, (w * xs)[None])

    assert slopes(xs).predict().tolist() == [1, 3]
    assert slopes(w * xs, hold=stop_gradient).predict().tolist() == [2, 6]
    descent, _ = scan(lambda c, _: (c - 0.25 * grad(c * c * w, c), None), w * 3, length=1)
    assert descent.predict() == 0
    for hidden in (
        lambda: slopes(w * xs),
        lambda: slopes(xs, start=w),
        lambda: slopes(xs, grow=lambda c: c * w),
        nested,
    ):
        with pytest.raises(DerivativeError, match="stop_gradient"):
            hidden()


@each_mark
@pytest.mark.parametrize("write", ["assigned", "in place", "in a branch"])
def test_no_state_becomes_non_finite(machine, mark, write):
    def act(w, t, delta):
        def spoil():
            w.total = w.total + 1e308

        if write == "in place":
            total = w.total
            total += 1e308
        else:
            spoil() if write == "assigned" else only_if(t >= 0, spoil)

    w = take(weight_under(act, machine, mark), 1)
    with pytest.raises(NonFiniteError, match="infinity in the State `total` of the weight"):
        take(w, 1)
    assert (w.total.tolist(), w.data.tolist(), w.hp.step) == ([1e308] * 2, [-1, -1], 1)


def test_state_that_starts_non_finite_may_stay_so(machine):
    def act(w, t, delta):
        w.total = np.where(np.arange(2) * 5 < t, 1.0, w.total)

    w = weight_under(act, machine)
    w.total = np.array([np.inf, np.nan])
    assert np.array_equal(take(w, 3).total, [1, np.nan], equal_nan=True)


def test_a_gradient_whose_square_overflows_changes_nothing(machine):
    hp = context(Adam, machine=machine)
    w = hp.FloatWeight(1.0)
    (w * np.float32(1)).train()
    before = (w.data, w.first_moment, w.second_moment, hp.step)
    with pytest.raises(NonFiniteError, match="`second_moment`"):
        (w * np.float32(1e21)).train()
    assert (w.data, w.first_moment, w.second_moment, hp.step) == before


@pytest.mark.parametrize("slope", [0.0, 1e-4, 1.0])
def test_adam_trains_a_float16_weight(machine, slope):
    w = context(Adam, learning_rate=0.125, machine=machine).NDArrayWeight(np.ones(2, np.float16))
    for _ in range(2):
        np.sum(w * np.float16(slope)).train()
    assert w.data.dtype == np.float16
    assert w.data.tolist() == [0.75 if slope else 1] * 2
