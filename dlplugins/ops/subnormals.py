"""Keeps subnormal numbers out of a weight's `State`.

A moment whose gradient is zero decays into them, and rounding then holds it there for ever. Many
processors take a hundred cycles to multiply one.
"""

from functools import partial

import numpy as np

from dlplugins.graph.node import Node
from dlplugins.graph.op_types import Composite, identity
from dlplugins.graph.spec import FLOAT32, FLOAT64, Value
from dlplugins.ops.assignment import ASSIGNMENTS

# Those of float16 are large enough to matter.
_SMALLEST = {dtype: np.finfo(dtype).smallest_normal for dtype in (FLOAT32, FLOAT64)}


@partial(Composite, listed=False)
def flushed(x: Value) -> Value:
    return np.where(np.abs(x) < _SMALLEST[x.dtype], 0, x)


def without_subnormals(value: object) -> object:
    """Zeros in their place. An assignment to a few rows is left so, and touches no others."""
    if isinstance(value, Node):
        source = value
        while source.op is identity:
            (source,) = source.operands
        is_whole = source.operands and source.op not in ASSIGNMENTS
        is_array = value.hp is None and not value.spec.weak and value.dtype in _SMALLEST
        return flushed(value) if is_whole and is_array else value
    if type(value) is np.ndarray or isinstance(value, np.floating):
        return flushed.evaluate(np.asarray(value)) if value.dtype in _SMALLEST else value
    return value
