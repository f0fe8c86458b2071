"""Runs the same ragged work on the interpreter and natively."""

from contextlib import nullcontext
from unittest import mock

import numpy as np

from dlplugins import nn
from dlplugins.core.trees import flatten_tree
from dlplugins.runtime import job
from plugins_contrib import LearningRate
from tests.helpers import context

# Rows and lengths, all of one class of sizes.
SIZES = [(3, 7), (5, 9), (4, 6), (2, 11), (6, 6), (7, 5)]


def descent(machine, *plugins, **settings):
    settings = {"learning_rate": 0.05, "dtype": "float64", **settings}
    return context(*plugins, LearningRate, machine=machine, **settings)


def failures(hp):
    return [
        why for family in hp.executor.cache.families.values() for why in family.variants.failures
    ]


def has_shared_code(hp):
    return any(family.variants.all for family in hp.executor.cache.families.values())


def never_interpreted():
    return mock.patch.object(job, "atomically", side_effect=AssertionError("interpreted"))


def assert_trees_close(found, expected):
    (ours, structure), (theirs, wanted) = flatten_tree(found), flatten_tree(expected)
    assert structure == wanted
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-10, strict=True)


def assert_shared(
    build, sizes=SIZES, most=2, plugins=(), is_whole=True, machine="native", **settings
):
    """`build(hp)` gives a function of a generator and sizes. Each result shows the steps before it.

    Unless `is_whole`, the runs may have parts in Python.
    """

    def results(hp):
        run, rng = build(hp), np.random.default_rng(0)
        return [run(rng, *each) for each in sizes]

    expected = results(descent("numpy", *plugins, **settings))
    hp = descent(machine, *plugins, **settings)
    with never_interpreted() if is_whole else nullcontext():
        assert_trees_close(results(hp), expected)
    assert failures(hp) == []
    assert 0 < hp.executor.compilations <= most
    return hp


class Tagger(nn.Model):
    def __init__(self, hp):
        self.table, self.dropout, self.head = hp.Embedding(9, 4), hp.Dropout(0.2), hp.Dense(4, 3)

    def forward(self, tokens):
        return self.head(self.dropout(np.tanh(self.table(tokens))).mean(1))


def sentences(rng, rows, length):
    return rng.integers(9, size=(rows, length)), rng.integers(3, size=rows)
