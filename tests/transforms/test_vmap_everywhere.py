"""`vmap` against a Python loop: for every row of the operation table, and on random graphs."""

import os
import zlib

import numpy as np
import pytest

from dlplugins import jvp, substitute, vjp, vmap
from tests.compiler.graphs import Builder
from tests.helpers import context, natively
from tests.nn.table import ROWS
from tests.ops.test_table import assert_same, leaves, operands
from tests.robustness.support import SOAK

SIZE = 3


def with_both_modes(outputs, inputs):
    varying, smooth = ([x for x in group if x.dtype.kind in "fc"] for group in (inputs, outputs))
    if not (varying and smooth):
        return outputs
    deltas, tangents = (
        [np.cos(np.arange(x.size)).reshape(x.shape) for x in xs] for xs in (smooth, varying)
    )
    backward = vjp(smooth, varying, deltas, allow_unused=True)
    return outputs + backward + jvp(smooth, varying, tangents, allow_unused=True)


def looped(f, inputs, axes):
    rows = [
        leaves(f(*(x if axis is None else x[at] for x, axis in zip(inputs, axes, strict=True))))
        for at in range(SIZE)
    ]
    return [np.stack(each) for each in zip(*rows, strict=True)]


def chosen_axes(rng, count):
    """At least one is mapped."""
    axes = [0 if rng.random() < 0.6 else None for _ in range(count)]
    axes[rng.integers(count)] = 0
    return axes


@pytest.mark.parametrize("row", ROWS, ids=[row.name for row in ROWS])
def test_an_operation_maps_within_and_around_both_modes(row):
    if not row.operands:
        return
    hp, number = context(machine="numpy"), zlib.crc32(row.name.encode())
    draws = [operands(row._replace(name=row.name + "'" * at), np.float64) for at in range(SIZE)]
    axes = chosen_axes(
        np.random.default_rng([number, int(os.environ.get("DLPLUGINS_SEED", 0))]), len(row.operands)
    )
    inputs = [
        hp.constant(each[0] if axis is None else np.stack(each))
        for each, axis in zip(zip(*draws, strict=True), axes, strict=True)
    ]

    def inner(*given):
        return with_both_modes(leaves(row.function(*given)), given)

    found = with_both_modes(leaves(vmap(row.function, axes)(*inputs)), inputs)
    expected = with_both_modes(looped(row.function, inputs, axes), inputs)
    found, expected = found + vmap(inner, axes)(*inputs), expected + looped(inner, inputs, axes)
    interpreted = hp.predict(found)
    assert_same(interpreted, hp.predict(expected))
    if SOAK or number % 8 == 0:
        assert_same(natively(hp, found), interpreted)


@pytest.mark.parametrize("seed", range(int(os.environ.get("DLPLUGINS_GRAPHS", "40"))))
def test_a_random_graph_and_its_gradients_map(seed):
    builder = Builder(
        rng := np.random.default_rng([seed, int(os.environ.get("DLPLUGINS_SEED", 0))])
    )
    layers, weights, hp = builder.build(), builder.weights, builder.hp
    axes = chosen_axes(rng, len(weights))
    scales = np.array([1, 0.5, -0.75])
    inputs = [
        hp.constant(w.data if axis is None else np.multiply.outer(scales.astype(w.dtype), w.data))
        for w, axis in zip(weights, axes, strict=True)
    ]

    def graph(*given):
        return substitute([*layers, *weights], dict(zip(weights, given, strict=True)))

    found = with_both_modes(vmap(graph, axes)(*inputs), inputs)
    expected = hp.predict(with_both_modes(looped(graph, inputs, axes), inputs))
    rounding = 1e-4 if any(w.dtype == np.float32 for w in weights) else 1e-11
    for ours, theirs in zip(hp.predict(found) + natively(hp, found), expected * 2, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, 0, rounding * np.abs(theirs).max(initial=10))
