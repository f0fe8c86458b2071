"""A turn of a scan costs only the rows that it touches, and a scan runs forward once."""

import numpy as np
import pytest

from dlplugins import grad, scan
from dlplugins.compiler.loop_ir import Loop, walk
from dlplugins.graph.program import flatten
from tests.compiler.guards import guard_pages
from tests.compiler.kernels import plan_of, work_in
from tests.helpers import context, natively

WIDTH = 16


def weight(hp, *shape):
    return hp.NDArrayWeight(np.random.default_rng(shape).normal(size=shape) / 4)


def written(hp, length, way="set"):
    """Row `t` of a carry is made from the row before it."""
    xs, mix = weight(hp, length, WIDTH), weight(hp, WIDTH, WIDTH)

    def turn(rows, given):
        t, x = given
        return getattr(rows.at[t], way)(np.tanh(rows[t - 1] @ mix + x)), None

    rows, _ = scan(turn, np.zeros_like(xs), (hp.constant(np.arange(length)), xs))
    return [rows, *grad((rows * rows).sum(), [xs, mix])]


def looked_up(hp, rows, length):
    table, tokens = weight(hp, rows, WIDTH), hp.constant(np.arange(length) * 7 % rows)
    last, _ = scan(lambda h, token: (np.tanh(h + table[token]), None), np.zeros(WIDTH), tokens)
    return [last, grad(last.sum(), table)]


def work_of(layers):
    return work_in(flatten(layers).program)


@pytest.mark.parametrize("way", ["set", "add"])
def test_writing_each_row_of_a_carry_is_linear_in_work_and_memory(way):
    short, long = (written(context(), length, way) for length in (500, 2000))
    assert plan_of(long).memory.arena_bytes < 16 * (2000 * WIDTH * 8)
    assert work_of(long[:1]) < 4.5 * work_of(short[:1])
    assert work_of(long) < 4.5 * work_of(short)


def test_more_lookups_cost_no_more_passes_over_the_table():
    short, long = (looked_up(context(), 50_000, length) for length in (100, 200))
    assert work_of(long) - work_of(short) < 50_000 * WIDTH
    assert plan_of(long).memory.arena_bytes < 1.1 * (50_000 * WIDTH * 8)


def test_the_rows_are_those_of_a_plain_loop():
    hp = context(machine="numpy")
    layers = [*written(hp, 19), *written(hp, 19, "add"), *looked_up(hp, 11, 19)]
    expected, rows = hp.predict(layers), np.zeros((19, WIDTH))
    for t, x in enumerate(weight(hp, 19, WIDTH).data):
        rows[t] = np.tanh(rows[t - 1] @ weight(hp, WIDTH, WIDTH).data + x)
    np.testing.assert_allclose(expected[0], rows)
    with guard_pages(at_end=True):
        for ours, theirs in zip(natively(hp, layers), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_a_carry_that_is_read_after_its_update_keeps_its_old_rows():
    hp = context(machine="numpy")
    start, places = weight(hp, 5, 3), hp.constant(np.array([1, 1, 4, 0, 1]))

    def turn(rows, at):
        new = rows.at[at].set(rows[at] * 2 + 1)
        return new, new[at] - rows[at] + rows.sum(0)

    layers = [*scan(turn, start, places), start + 0]
    expected = hp.predict(layers)
    for ours, theirs in zip(natively(hp, layers), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_a_scan_and_its_gradient_take_one_loop_each():
    w = context().DoubleWeight(0.5)
    last, stack = scan(lambda c, x: (np.tanh(c * w + x), np.sin(c)), w, np.zeros(123))
    cost = last + stack.sum()
    statements = walk(plan_of([cost, grad(cost, w)]).statements)
    assert [x.length for x in statements if isinstance(x, Loop) and x.length > 1] == [123, 123]
