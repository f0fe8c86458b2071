"""Graphs that never repeat, run from natively compiled operations."""

from unittest import mock

import numpy as np
import pytest

from dlplugins import Builtins, Factory, nn
from dlplugins.runtime import op_by_op as stitching
from plugins_contrib import Momentum
from tests.compiler.graphs import Builder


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


def test_trees_train_as_in_the_interpreter():
    with mock.patch.object(stitching, "_run", side_effect=stitching._run) as stitched:
        found = train_trees("auto", 80)
    assert stitched.call_count > 20
    for ours, theirs in zip(found, train_trees("numpy", 80), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_a_bad_label_is_still_named():
    with pytest.raises(IndexError, match="label 7"):
        train_trees("auto", 80, last_label=7)


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_get_the_interpreters_deltas(seed):
    builder = Builder(np.random.default_rng(seed))
    hp, loss = builder.hp, builder.build()[0].sum()
    _, expected = hp.deltas(loss, builder.weights)
    hp.machine = "auto"
    hp.executor.restart()
    at_once = mock.patch.multiple(stitching, _RUNS_BEFORE_COMPILING=0, _PIECE_COST=0)
    with at_once, mock.patch("dlplugins.runtime.gradients.FEWEST_OPERATIONS", 0):
        _, found = hp.deltas(loss, builder.weights)
    assert set(map(id, found)) == set(map(id, expected))
    for weight, delta in expected.items():
        np.testing.assert_allclose(found[weight], delta, atol=1e-4 * np.abs(delta).max(initial=1))
