"""Checks on values. Native code only notes that one failed, and the interpreter then says why."""

import cmath
import math
from collections.abc import Callable

import numpy as np

from dlplugins.core.errors import BoundsError, DLPluginsError, DTypeError
from dlplugins.graph.cell import current
from dlplugins.graph.node import Node
from dlplugins.graph.op_types import Primitive, passing
from dlplugins.graph.spec import BOOL, INT64, UINT64, Spec, Value
from dlplugins.graph.tracing import Tracing


def _bounded(index: Value, size: int, wraps: bool, noun: str) -> Value:
    index = np.asarray(index)
    lowest = -size if wraps else 0
    if index.dtype == INT64 and index.size and np.maximum.reduce(index.view(UINT64), None) < size:
        return index  # As unsigned, a negative one is huge, so one pass checks both ends.
    valid = (index >= lowest) & (index < size)
    if index.dtype.kind == "f":
        valid &= index == np.trunc(index)
    if not valid.all():
        position = [int(each) for each in np.argwhere(~valid)[0]]
        place = f" at {position}" if position else ""
        raise BoundsError(
            f"The {noun} {index[tuple(position)]}{place} is out of range: "
            f"it must be a whole number from {lowest} to {size - 1}."
        )
    index = index.astype(np.int64, copy=False)
    return np.where(index < 0, index + size, index) if wraps else index


def _infer_bounded(index: Spec, size: int, wraps: bool, noun: str) -> Spec:
    if wraps and index.dtype.kind not in "iu":
        raise DTypeError(f"An {noun} must be an integer, not {index.dtype}.")
    if index.size and not size:
        raise BoundsError(f"No {noun} fits an axis of length 0.")
    return Spec(index.shape, INT64)


# An index or label as int64 in `range(size)`. If it `wraps`, a negative one counts from the end.
bounded = Primitive("bounded", _bounded, _infer_bounded)


def _check(*conditions: Value) -> Value:
    if not all(np.all(condition) for condition in conditions):
        raise DLPluginsError("A check on the values of a traced step failed.")
    return np.empty(0, BOOL)


# Its result is empty: it is an output only so that the conditions are computed.
check = Primitive("check", _check, lambda *conditions: Spec((0,), BOOL))


def _guarded(x: Value, condition: Value, error: type[Exception], message: str) -> Value:
    if not np.all(condition):
        raise error(message)
    return x


# Gives its first operand, but raises `error(message)` unless its second is true everywhere.
guarded = passing("guarded", _guarded)


def is_plainly_finite(value: Value) -> bool:
    """The quickest test there is. False settles nothing: the squares may overflow."""
    if type(value) is np.ndarray:
        return cmath.isfinite(np.vdot(value, value))
    return isinstance(value, np.floating) and math.isfinite(value)


def require(condition: Value, failure: Callable[[], Exception]) -> None:
    """Raises unless `condition` holds everywhere. While tracing, it is checked at every run."""
    if isinstance(condition, Node):
        tracing = current.get()
        assert isinstance(tracing, Tracing)
        tracing.conditions.append(condition)
    elif not condition.all():
        raise failure()
