"""Graphs that never repeat, run from natively compiled operations."""

from types import SimpleNamespace

import numpy as np
import pytest

from dlplugins import Builtins, Factory, nn
from plugins_contrib import Momentum
from tests.compiler.graphs import Builder


@pytest.fixture
def op_by_op(monkeypatch):
    """All that these tests know of the mechanism. `answers` counts the gradients that it gave, and
    `hurry(hp)` makes it take the next graph, however short or new.
    """
    from dlplugins.runtime import op_by_op as mechanism
    from dlplugins.runtime import policy

    def counted(*arguments, run=mechanism._run):
        results = run(*arguments)
        seen.answers += results is not None
        return results

    def hurry(hp):
        monkeypatch.setattr(policy.Policy, "should_compile_operations", lambda *_: True)
        monkeypatch.setattr(policy, "FEWEST_OP_BY_OP", 0)
        hp.machine = "auto"
        hp.executor.restart()

    monkeypatch.setattr(mechanism, "_run", counted)
    seen = SimpleNamespace(answers=0, hurry=hurry)
    return seen


def train_trees(machine, steps, last_label=1):
    hp = Factory(Builtins, Momentum).new(learning_rate=0.01, seed=0, machine=machine, dtype=float)
    join, head, unused = hp.Dense(8, 4), hp.Dense(4, 3), hp.DoubleWeight(1.0)
    rng = np.random.default_rng(0)

    def encode(leaves):
        if leaves == 1:
            return rng.normal(size=(1, 4))
        left = int(rng.integers(1, leaves))
        hidden = np.tanh(join(np.concatenate([encode(left), encode(leaves - left)], 1)))
        return hidden * hidden - hidden * (unused > 0)

    for label in [1] * steps + [last_label]:
        loss = nn.cross_entropy(head(encode(20)), [label]).train()
    return loss, join.weight.data, head.bias.data, unused.momentum_buffer


def test_trees_train_as_in_the_interpreter(op_by_op):
    found = train_trees("auto", 80)
    assert op_by_op.answers > 20
    for ours, theirs in zip(found, train_trees("numpy", 80), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_a_bad_label_is_still_named(op_by_op):
    with pytest.raises(IndexError, match="label 7"):
        train_trees("auto", 80, last_label=7)
    assert op_by_op.answers > 20


class StraightBuilder(Builder):
    """With no `scan` or `cond`, either of which leaves the whole graph to the interpreter."""

    move_scan = move_cond = Builder.move_binary


def assert_the_interpreters_deltas(op_by_op, builder, last):
    # Unequal shares, since a delta of ones would look the same in any order.
    hp, loss = builder.hp, np.sum(last * builder.rng.normal(size=last.shape).astype(last.dtype))
    _, expected = hp.deltas(loss, builder.weights)
    op_by_op.hurry(hp)
    _, found = hp.deltas(loss, builder.weights)
    assert set(map(id, found)) == set(map(id, expected)) != set()
    for weight, delta in expected.items():
        np.testing.assert_allclose(found[weight], delta, atol=1e-4 * np.abs(delta).max(initial=1))


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_get_the_interpreters_deltas(op_by_op, seed):
    builder = StraightBuilder(np.random.default_rng(seed))
    assert_the_interpreters_deltas(op_by_op, builder, builder.build()[0])
    assert op_by_op.answers == 1


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("move", [Builder.move_scan, Builder.move_cond], ids=["scan", "cond"])
def test_control_flow_is_left_to_the_interpreter(op_by_op, move, seed):
    builder = Builder(np.random.default_rng(seed))
    rows = builder.leaf((3, 2)) * builder.build()[0].sum()
    assert_the_interpreters_deltas(op_by_op, builder, move(builder, rows))
    assert op_by_op.answers == 0
