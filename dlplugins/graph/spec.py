"""What is known of a value before it is computed."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, Union

import numpy as np

if TYPE_CHECKING:
    from dlplugins.graph.node import Node

Value: TypeAlias = Union[np.ndarray, "Node"]
"""Rules and composites are written once, for both."""
Operand: TypeAlias = Value | float | np.generic
Result: TypeAlias = Value | tuple[Value, ...]
"""An operation that has several results computes a tuple."""
Parts: TypeAlias = dict[int, Value]
"""The delta or tangent of several results, by position. One that is zero is left out."""
Delta: TypeAlias = Value | Parts
Shape = tuple[int, ...]
DType = np.dtype
Arguments = tuple[object, ...]
Named = dict[str, object]

BOOL: DType = np.dtype(bool)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)


class Spec(NamedTuple):
    """A weak value is a Python number: as in NumPy, it takes the precision of what it meets."""

    shape: Shape
    dtype: DType
    weak: int = False
    """True for a Python number, and 2 in `HUGE_INTEGER`."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Bundle(NamedTuple):
    """The spec of an operation that has several results."""

    parts: tuple[Spec, ...]


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    """As NumPy's, for sizes that vary too. None if they do not fit."""
    extents = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(extents) - len(shape)):
            if extents[axis] == 1:
                extents[axis] = extent
            elif extent not in (1, extents[axis]):
                return None
    return tuple(extents)


def parts_of(spec: Spec | Bundle) -> tuple[Spec, ...]:
    return spec.parts if isinstance(spec, Bundle) else (spec,)


def is_complex(spec: Spec | Bundle) -> bool:
    return isinstance(spec, Spec) and spec.dtype.kind == "c"


def real_dtype(dtype: DType) -> DType:
    """That of each part, if it is complex."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def paired(spec: Spec) -> Spec:
    """A complex value as it lies in memory: real, with a last axis for its two parts."""
    return Spec((*spec.shape, 2), real_dtype(spec.dtype)) if is_complex(spec) else spec


def is_numeric(dtype: DType) -> bool:
    """Whether a node can have it."""
    return dtype.kind in "fiub" or dtype.char in "FD"


class HugeInteger(float):
    """A Python integer beyond 64 bits. Only floating-point work can use it, so it is held so."""

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **kw: object
    ) -> object:
        return self.__array_function__(getattr(ufunc, method), (), inputs, kw)

    def __array_function__(
        self, function: Callable[..., object], types: object, arguments: Arguments, keywords: Named
    ) -> object:
        """NumPy lets a plain float take the precision of an array, but not a subclass."""
        if any(hasattr(each, "spec") for each in arguments):
            return NotImplemented  # A node is to know that this was an integer.
        return function(*map(_plain, arguments), **{key: _plain(x) for key, x in keywords.items()})


def _plain(value: object) -> object:
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_plain, value))
    return float(value) if type(value) is HugeInteger else value


HUGE_INTEGER = Spec((), FLOAT64, weak=2)
_LARGE_INTEGER = Spec((), UINT64, weak=True)

PYTHON_NUMBERS: dict[type, Spec] = {
    bool: Spec((), BOOL, weak=True),
    int: Spec((), INT64, weak=True),
    float: Spec((), FLOAT64, weak=True),
    complex: Spec((), COMPLEX128, weak=True),
    HugeInteger: HUGE_INTEGER,
}


_OF_NUMPY = (np.ndarray, np.generic)


def spec_of(value: Operand) -> Spec:
    if isinstance(value, _OF_NUMPY):
        # Several times quicker than the constructor of a named tuple.
        return tuple.__new__(Spec, (value.shape, value.dtype, False))
    if type(value) is int and not -(2**63) <= value < 2**63:
        return _LARGE_INTEGER if 0 < value < 2**64 else HUGE_INTEGER
    return PYTHON_NUMBERS.get(type(value)) or value.spec  # type: ignore[union-attr]


def is_python_integer(spec: Spec) -> bool:
    return spec == HUGE_INTEGER or bool(spec.weak and spec.dtype.kind in "iu")
