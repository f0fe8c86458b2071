"""Turns what each rank finds on its own rows into what one process would find on them all."""

import operator
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from dlplugins.core.errors import RankError
from dlplugins.core.trees import flatten_tree, unflatten_tree
from dlplugins.graph.node import Node
from dlplugins.graph.spec import Value
from dlplugins.ops.elementwise import stop_gradient
from dlplugins.runtime.computation import Run
from dlplugins.runtime.protocols import Deltas, Trainable
from dlplugins.training.ranks import ranks
from dlplugins.training.terms import Kind, Reduction, Terms


def shares_of(
    terms: Terms, sizes: Sequence[Sequence[float]], shares: Sequence[float], are_copies: bool
) -> dict[Reduction, Sequence[float]]:
    """What each rank's term of each reduction counts for. `sizes` has theirs on each rank.

    `shares` are the ranks' shares of the rows. If they `are_copies`, each has the whole batch.
    """
    if len(set(map(len, sizes))) > 1:
        raise RankError("The ranks' losses are reduced differently. Each must build the same loss.")
    found: dict[Reduction, Sequence[float]] = {}
    for reduction, own in zip(terms.found, zip(*sizes, strict=True), strict=True):
        if reduction.kind in (Kind.MEAN, Kind.RATIO) and sum(own):
            found[reduction] = [size / sum(own) for size in own]
        else:
            is_added = reduction.kind is Kind.SUM and not are_copies
            found[reduction] = [1.0] * len(own) if is_added else shares
    return found


def reweighted(terms: Terms, dues: Mapping[Reduction, float], share: float) -> list[Value]:
    """The roots of a loss that counts for `share`, though each of its terms is due another."""

    def scaled(term: Value, reduction: Reduction) -> Value:
        extra = dues[reduction] / share - 1
        # An array is reported as it is, since it holds this rank's own rows.
        return term + extra * (term - stop_gradient(term) if term.shape else term)

    return terms.changed(scaled)


def mean_value(trees: Sequence[object], shares: Sequence[float]) -> object:
    """A value with axes has the rank's own rows, and stays as it is."""
    leaves, structures = zip(*map(flatten_tree, trees), strict=True)
    columns, rank = zip(*leaves, strict=True), ranks().rank
    means = (x[rank] if np.ndim(x[0]) else sum(map(operator.mul, x, shares)) for x in columns)
    return unflatten_tree(structures[0], means)


def note_mean_statistics(
    run: Run, before: Collection[Node], seen: Sequence[list[Value]], shares: Sequence[float]
) -> None:
    """Running statistics move by what all ranks have `seen`, in the step's first pass."""
    noted, new = {node.operands[1] for node in before}, [x for x in run.observed if x not in before]
    for node, *by_rank in zip(new, *seen, strict=False):
        if node.operands[1] in noted:
            del run.observed[node]
        else:
            run.observed[node] = sum(map(operator.mul, by_rank, shares))


def mean_deltas(deltas: Deltas, share: float) -> dict[Trainable, Value]:
    """All of the deltas travel in one buffer."""
    arrays = list(map(np.asarray, deltas.values()))
    dtype = np.result_type(np.float32, *{array.dtype for array in arrays})
    buffer, end, views = np.empty(sum(array.size for array in arrays), dtype), 0, []
    for array in arrays:
        start, end = end, end + array.size
        views.append(np.multiply(array, share, buffer[start:end].reshape(array.shape)))
    ranks().add_up(buffer)
    return dict(zip(deltas, views, strict=True))
