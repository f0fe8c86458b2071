"""How a loss is reduced over a batch, which decides how its values combine over an epoch."""

from typing import Any

import numpy as np

from dlplugins.core.trees import map_tree
from dlplugins.ops.reductions import total
from dlplugins.training.batches import rows_of
from dlplugins.training.joining import joined
from dlplugins.training.rehearsal import interpreted, rehearsed


def scalar_terms(loss: Any) -> list[Any]:
    """The layers that reach the loss through arithmetic on scalars, and the loss itself."""
    scalars, seen = [loss], {id(loss)}
    for layer in scalars:
        for operand in layer.operands:
            if not operand.shape and id(operand) not in seen:
                seen.add(id(operand))
                scalars.append(operand)
    return scalars


def is_summed(trainer: Any, loss: Any, output: Any, target: Any) -> bool | None:
    """Whether the loss doubles with its rows. None if this batch cannot tell.

    The graph alone does not say: `sum / 2` is a sum, and `sum / len(target)` is a mean.
    """
    if not any(x.op is total or ("reduction", "sum") in x.params for x in scalar_terms(loss)):
        return False
    rows = rows_of((output, target))

    def twice(leaf: Any) -> Any:
        return np.concatenate([leaf, leaf]) if getattr(leaf, "shape", ())[:1] == (rows,) else leaf

    def both() -> Any:
        doubled = trainer.loss(map_tree(twice, output), joined([target] * 2, [rows] * 2))
        return interpreted([loss, doubled], training=False)

    try:
        once, doubled = rehearsed(trainer, both)
    except Exception:  # It takes batches of one size alone, or uses more than it is given.
        return bool(loss.op is total or ("reduction", "sum") in loss.params)
    return bool(abs(doubled / once - 2) < 0.25) if once and np.isfinite(once) else None
