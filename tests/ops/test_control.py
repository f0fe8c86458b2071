"""`scan` and `cond`."""

import numpy as np
import pytest

from dlplugins import ShapeError, cond, explain, grad, operation, scan
from dlplugins.testing import check_gradients

RNG = np.random.default_rng(0)


def test_scan_stacks_and_carries(hp):
    x = hp.DoubleWeight(2.0)
    carry, stacked = scan(lambda c, v: (c + v, c * v), x, np.arange(3.0))
    assert (carry.predict(), stacked.predict().tolist()) == (5, [0, 2, 6])


def test_scan_runs_on_plain_arrays_and_promotes_its_carry():
    total, running = scan(lambda c, v: (c + v, c + v), 0, [0.5, 1.5], reverse=True)
    assert (total, running.tolist()) == (2, [2, 1.5])


def test_carries_may_swap_and_count(hp):
    start = (hp.constant(0), hp.constant(1))
    (a, _), _ = scan(lambda c, _: ((c[1], c[0] + c[1]), None), start, length=50)
    assert (a.predict(), a.dtype) == (12586269025, np.int64)


def test_an_empty_scan_gives_its_start(hp):
    w = hp.NDArrayWeight([1.0, 2.0])
    carry, stacked = scan(lambda c, v: (c * v, c), w, np.ones((0, 2)))
    assert stacked.predict().shape == (0, 2)
    assert grad(carry.sum(), w).predict().tolist() == [1, 1]


def test_nested_scans_and_conds_over_trees_differentiate(machine):
    def outer(state, row, w):
        def inner(c, v):
            return cond(v > 0, lambda c: np.tanh(c * v + w[0]), lambda c: c - v * w[1], c), c

        last, seen = scan(inner, state["sum"], row["values"])
        return {"sum": last, "seen": state["seen"] * seen * row["gain"]}, (last * w, None)

    def run(w, values, gains):
        start = {"sum": 0.0, "seen": np.ones(3)}
        return scan(lambda s, r: outer(s, r, w), start, {"values": values, "gain": gains})

    check_gradients(run, RNG.normal(size=2), RNG.normal(size=(2, 3)), [1.5, 0.5], machine=machine)


def test_a_scan_differentiates_to_third_order():
    check_gradients(
        lambda w, xs: scan(lambda c, x: (np.sin(c * w + x), c), w, xs), 0.3, [1.0, 2.0], order=3
    )


def test_only_the_chosen_branch_runs(hp):
    calls = []

    @operation(opaque=True)
    def noted(x):
        calls.append(x)
        return x

    noted.backward(lambda delta, out, x: delta)
    w, table = hp.DoubleWeight(1.0), hp.constant([1.0])
    loss = cond(w > 0.9, lambda: noted(w), lambda: w * table[(w > 0.9).astype(int)] * 2)
    assert [loss.train(), loss.train(), w.data, calls] == [1, 1.5, 0.25, [1]]


def test_loops_and_branches_stay_so_in_native_code(hp):
    hp.machine = "native"
    w = hp.DoubleWeight(1.0)
    text = explain(scan(lambda c, v: (cond(v > 0, np.sin, np.cos, c), None), w, np.ones(5000))[0])
    assert "loop of 5000 steps" in text
    assert "branch" in text


def test_cond_follows_the_mode(hp):
    w = hp.DoubleWeight(1.0)
    layer = cond(hp.training, lambda: w * 2, lambda: w)
    assert [layer.predict(), layer.train(), w.data] == [1, 2, 0.5]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda w: scan(lambda c, v: (c + v, None), w[0], np.ones((3, 2))), r"\(\) became \(2,\)"),
        (lambda w: scan(lambda c, v: c, w, np.ones(3)), "pair"),
        (lambda w: scan(lambda c, v: ((c, c), v), w, np.ones(3)), "structure"),
        (lambda w: scan(lambda c, v: (c, v), w, (np.ones(3), np.ones(4))), "one length"),
        (lambda w: cond(w > 0, np.sin, np.cos, w), "np.where"),
        (lambda w: cond(w[0] > 0, np.sin, np.sum, w), "alike"),
    ],
)
def test_mistakes_are_named(hp, build, message):
    with pytest.raises(ShapeError, match=message):
        build(hp.NDArrayWeight([1.0, 2.0]))


def test_trees_are_matched_by_key(hp):
    w = hp.NDArrayWeight([1.0, 2.0])
    last, _ = scan(lambda c, v: ({"b": c["b"] + v, "a": c["a"]}, None), {"a": 0.0, "b": 1.0}, w)
    chosen = cond(w[0] < 0, lambda: {"a": w[0], "b": 1}, lambda: {"b": 2, "a": w[1]})
    assert hp.predict([last, chosen]) == [{"a": 0, "b": 4}, {"a": 2, "b": 2}]


def test_a_carry_may_be_a_list_of_numbers(hp):
    last, _ = scan(lambda c, v: ([c[0] + v, c[1] * v], None), [0.0, 1.0], hp.constant([2.0, 3.0]))
    assert last.predict().tolist() == [5, 6]


def test_a_length_is_a_whole_number(hp):
    with pytest.raises(ShapeError, match="length"):
        scan(lambda c, _: (c, None), hp.constant(0), length=2.5)


def test_a_body_that_only_draws_gives_a_layer(hp):
    _, walk = scan(lambda c, _: (c, hp.random.normal(())), 0.0, length=3)
    assert len(set(walk.predict())) == 3
    assert 0 < cond(True, lambda: hp.random.uniform(()), lambda: 0.0).predict() < 1
