"""Losses that loop over examples in Python, in windows of batches that have one row."""

import numpy as np
import pytest

from dlplugins import UnsupportedError, nn
from tests.training.test_counts import EVEN, WITH_ONE, large_batch, slices
from tests.training.test_terms import update

ONES = range(13)


def errors(b, columns=3):
    return [(b.model(x) - y)[:columns] ** 2 for x, y in zip(b.x, b.y, strict=True)]


def added(b, reduce):
    loss = 0.0
    for each in errors(b):
        loss += reduce(each)
    return loss


def from_the_first(b):
    loss = None
    for each in errors(b):
        loss = each.mean() if loss is None else loss + each.mean()
    return loss


def from_a_penalty(b):
    loss = np.sum(b.w**2)
    for each in errors(b):
        loss += each.mean()
    return loss


def over_time(b):
    loss = 0
    for column in range(3):
        loss += b.squares[:, column].mean()
    return loss


def with_penalties(b):
    loss = 0
    loss += b.squares.mean()
    for weight in [b.w]:
        loss += np.sum(weight**2)
    return loss


def through_layers(b):
    out = b.out
    for _ in range(1):
        out = out + np.tanh(out)
    return nn.mse_loss(out, b.y)


EXACT = {
    "sums": lambda b: added(b, np.sum),
    "a mean of means": lambda b: added(b, np.mean) / len(b.y),
    "a mean of arrays of one number": lambda b: sum(errors(b, 1)) / len(b.y),
    "a stack of means": lambda b: np.stack([x.mean() for x in errors(b)]).mean(),
    "a stack of sums": lambda b: np.stack([x.sum() for x in slices(b)]).mean(),
    "no loop over examples: time": over_time,
    "no loop over examples: penalties": with_penalties,
    "no loop over examples: layers": through_layers,
    "no loop over examples: terms": lambda b: sum([b.squares.mean(), np.abs(b.out).mean()]),
    "no loop over examples: a set": lambda b: np.tanh(sum(b.model(k * b.x) for k in (1, 2))).mean(),
}


@pytest.mark.parametrize("loss", EXACT.values(), ids=EXACT)
def test_a_window_equals_the_large_batch(machine, loss):
    for cuts in (ONES, WITH_ONE) if machine == "numpy" else [ONES]:
        np.testing.assert_allclose(update(loss, cuts, machine), large_batch(loss), rtol=1e-9)


REFUSED = {
    "means": (lambda b: added(b, np.mean), ONES, "took one turn"),
    "Python's sum": (lambda b: sum(x.mean() for x in slices(b)), ONES, "took one turn"),
    "a stack": (lambda b: np.stack([x.mean() for x in slices(b)]).sum(), ONES, "took one turn"),
    "from the first": (from_the_first, ONES, "not from 0"),
    "from the first of several": (from_the_first, EVEN, "not from 0"),
    "from a penalty": (from_a_penalty, EVEN, "not from 0"),
    "arrays": (lambda b: sum(errors(b)).mean(), ONES, "an array for each example"),
    "several arrays": (lambda b: sum(slices(b)).sum() / len(b.y), EVEN, "an array for each"),
    "a layer's rows": (lambda b: sum(b.squares).mean(), EVEN, "an array for each example"),
}


@pytest.mark.parametrize(("loss", "cuts", "said"), REFUSED.values(), ids=REFUSED)
def test_what_may_be_a_sum_over_examples_or_not_is_refused(machine, loss, cuts, said):
    with pytest.raises(UnsupportedError, match=said):
        update(loss, cuts, machine)
