"""What is known of a value before it is computed."""

import math
from typing import Any, NamedTuple

import numpy as np

# An array, a Python number or a node: rules and composites are written once for all three.
Value = Any
Shape = tuple[int, ...]
DType = np.dtype[Any]

BOOL: DType = np.dtype(bool)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)


class Spec(NamedTuple):
    """A weak value is a Python number: as in NumPy, it takes the precision of what it meets."""

    shape: Shape
    dtype: DType
    weak: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Bundle(NamedTuple):
    """The spec of an operation that has several results."""

    parts: tuple[Spec, ...]


PYTHON_NUMBERS: dict[type, Spec] = {
    bool: Spec((), BOOL, weak=True),
    int: Spec((), INT64, weak=True),
    float: Spec((), FLOAT64, weak=True),
}


_OF_NUMPY = (np.ndarray, np.generic)


def spec_of(value: Value) -> Spec:
    if isinstance(value, _OF_NUMPY):
        # Several times quicker than the constructor of a named tuple.
        return tuple.__new__(Spec, (value.shape, value.dtype, False))
    spec: Spec = PYTHON_NUMBERS.get(type(value)) or value.spec
    return spec


def filled(spec: Spec, number: float) -> Value:
    """A read-only array of one repeated number, which takes no memory."""
    scalar = spec.dtype.type(number)
    return np.broadcast_to(scalar, spec.shape) if spec.shape else scalar
