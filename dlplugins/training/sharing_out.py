"""Tries whether a model gives each row the same on a part of a batch as on the whole.

That also finds rows that meet in plain NumPy, as in `x - x.mean(0)`, which no graph shows.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dlplugins.core.origins import Origin
from dlplugins.core.trees import flatten_tree
from dlplugins.graph.arrays import Array, is_array, on_host
from dlplugins.graph.node import Node
from dlplugins.graph.program import flatten
from dlplugins.training.batches import Batch, rows_between, rows_of
from dlplugins.training.coupling import SPLIT
from dlplugins.training.evidence import refusal
from dlplugins.training.joint_norms import is_by_batch
from dlplugins.training.rehearsal import interpreted, rehearsed

if TYPE_CHECKING:
    from dlplugins.training.trainer import Trainers

_MOST_ROWS = 8  # Among few, each weighs most on the others.
_ROUNDING = 0.02  # Of an array's largest value, which leaves room for bfloat16.
_COMPLAINT = (
    "The model or the loss computes a row from the other rows of its batch, as `x - x.mean(0)` "
    f"does, {SPLIT}. Or prepare that array for the whole batch, in the `Dataset`'s `transform`"
)


class _Seen(NamedTuple):
    origin: Origin | None
    array: Array


def require_rows_apart(trainer: "Trainers.Trainer", batch: Batch) -> None:
    rows = min(rows_of(batch), _MOST_ROWS)
    spans = [(0, 2), (1, 4), (2, rows)]

    def tries() -> list[list[_Seen]]:
        return [_seen(trainer, rows_between(batch, *x)) for x in [(0, rows), spans[0], *spans]]

    try:
        found = rehearsed(trainer, tries)
    except Exception:  # The trainer's `step` calls them in another way, or will report this itself.
        return
    for whole, again, *parts in zip(*found, strict=False):
        is_steady = np.array_equal(again.array, parts[0].array)
        if is_steady and whole.array.shape[:1] == (rows,):
            for span, part in zip(spans, parts, strict=True):
                if part.origin == whole.origin and _differs(whole.array, slice(*span), part.array):
                    raise refusal(_COMPLAINT, whole.origin)


def _seen(trainer: "Trainers.Trainer", batch: Batch) -> list[_Seen]:
    """The outputs in inference, and the arrays that the loss's graph is given."""
    output = trainer.model(*batch[:-1])
    outputs, losses = (
        [x for x in flatten_tree(tree)[0] if isinstance(x, Node)]
        for tree in (output, trainer.loss(output, batch[-1]))
    )
    nodes = flatten(losses).nodes
    given = [(node, x.source) for node in nodes for x in node.operands if is_array(x.source)]
    found = [_Seen(node.origin, np.asarray(on_host(array))) for node, array in given]
    if any(is_by_batch(node, training=False) for node in nodes):  # Ranks compute that together.
        return found
    return [*map(_Seen, [x.origin for x in outputs], interpreted(outputs, training=False)), *found]


def _differs(whole: Array, rows: slice, part: Array) -> bool:
    """An array with one value throughout, such as `1 / len(y)`, says nothing of its rows."""
    if whole.dtype.kind not in "fc" or part.shape != whole[rows].shape:
        return False
    slack = _ROUNDING * np.max(abs(whole), where=np.isfinite(whole), initial=0)
    is_close = np.allclose(part, whole[rows], 0, slack, equal_nan=True)
    return not is_close and bool(np.any(whole != whole.flat[:1]))
