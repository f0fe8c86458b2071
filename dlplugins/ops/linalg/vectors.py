"""The cross product."""

import numpy as np

from dlplugins.core.errors import ShapeError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.op import as_value
from dlplugins.graph.spec import Value
from dlplugins.ops.shapes import moveaxis


@implements(np.cross)
def _cross(
    a: object, b: object, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Value:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = moveaxis(as_value(a), axisa, -1), moveaxis(as_value(b), axisb, -1)
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise ShapeError(f"cross needs vectors of 3, not of {a.shape[-1]} and {b.shape[-1]}.")
    (a0, a1, a2), (b0, b1, b2) = np.unstack(a, axis=-1), np.unstack(b, axis=-1)
    return np.stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axisc)


implements(np.linalg.cross)(lambda x1, x2, /, *, axis=-1: _cross(x1, x2, axis=axis))
