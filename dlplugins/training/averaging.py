"""Turns what each rank finds on its own rows into what one process would find on them all."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlplugins.core.trees import flatten_tree, map_tree
from dlplugins.graph.spec import Value
from dlplugins.plugins.derivatives import substitute
from dlplugins.training.ranks import ranks


def reweighted(
    loss: Any, means: Sequence[Any], counts: Sequence[Sequence[float]], share: float
) -> Any:
    """`loss`, for a rank that has `share` of the rows, but another share of the labels that count.

    `means` are its terms that average over labels, and `counts` has their divisors on each rank.
    """
    scaled = {}
    for mean, divisors in zip(means, zip(*counts, strict=True), strict=True):
        due = divisors[ranks().rank] / (sum(divisors) or 1)
        if not math.isclose(due, share, rel_tol=1e-14):
            scaled[mean] = mean * (due / share)
    return substitute(loss, scaled) if scaled else loss


def mean_value(trees: Sequence[Any], shares: Sequence[float]) -> Any:
    """A value with axes has the rank's own rows, and stays as it is."""
    columns = zip(*(flatten_tree(tree)[0] for tree in trees), strict=True)
    means = (
        column[ranks().rank] if np.ndim(column[0]) else sum(map(operator.mul, column, shares))
        for column in columns
    )
    return map_tree(lambda _: next(means), trees[0])


def mean_deltas(deltas: dict[Any, Value], share: float) -> dict[Any, Value]:
    """All of the deltas travel in one buffer."""
    arrays = list(map(np.asarray, deltas.values()))
    dtype = np.result_type(np.float32, *{array.dtype for array in arrays})
    buffer, end, views = np.empty(sum(array.size for array in arrays), dtype), 0, []
    for array in arrays:
        start, end = end, end + array.size
        views.append(np.multiply(array, share, buffer[start:end].reshape(array.shape)))
    ranks().add_up(buffer)
    return dict(zip(deltas, views, strict=True))
