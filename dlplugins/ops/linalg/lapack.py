"""The kind of operation that calls LAPACK, and what the rules on matrices share."""

from collections.abc import Callable

import numpy as np

from dlplugins.core.errors import DLPluginsError, DTypeError, ShapeError
from dlplugins.graph.op_types import DeltaRule, Hosted, Infer, promoted
from dlplugins.graph.sizes import smaller
from dlplugins.graph.spec import FLOAT32, FLOAT64, Result, Value, spec_of
from dlplugins.ops.elementwise import cast, floating
from dlplugins.ops.shapes import arange


class LinAlgError(DLPluginsError, np.linalg.LinAlgError):
    """A matrix is singular, not positive definite, or not finite where it must be."""


class Lapack(Hosted):
    """Works on each matrix of a stack.

    Every operand has two axes at least, and those before the last two broadcast. Every result
    starts with those leading axes.
    """

    def __init__(
        self,
        name: str,
        routine: Callable[..., Result],
        infer: Infer,
        *rules: DeltaRule | None,
        listed: bool = True,
    ) -> None:
        def evaluate(*stacks: Value, **params: object) -> Result:
            try:
                return routine(*stacks, **params)
            except np.linalg.LinAlgError as error:
                is_finite = np.isfinite(stacks[0]).all()
                cause = error if is_finite else "The matrix holds NaN or infinity"
                raise LinAlgError(f"{name} failed: {cause}.") from None

        super().__init__(name, evaluate, infer, rules, listed=listed)


def matrices(name: str, a: object) -> Value:
    """Users' data as a stack of matrices, in a precision that LAPACK has."""
    a = floating(a)
    if a.ndim < 2:
        raise ShapeError(f"{name} needs matrices, not the shape {a.shape}.")
    if a.dtype not in (FLOAT32, FLOAT64):
        raise DTypeError(f"{name} needs float32 or float64, not {a.dtype}.")
    return a


def squares(name: str, a: object) -> Value:
    a = floating(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"{name} needs square matrices, not the shape {a.shape}.")
    return matrices(name, a)


def system(name: str, a: Value, b: Value) -> tuple[Value, Value]:
    """Matrices and their right sides in one dtype, with a vector as one column."""
    if b.shape[-2:][:1] != a.shape[-2:-1]:
        raise ShapeError(
            f"{name} cannot match a matrix of {a.shape} with a right side of {b.shape}."
        )
    b = matrices(name, b[:, None] if b.ndim == 1 else b)
    dtype = promoted(spec_of(a), spec_of(b))
    return cast(a, dtype), cast(b, dtype)


def shorter_side(shape: tuple[int, ...]) -> int:
    return smaller(*shape[-2:])


def on_diagonal(side: int) -> Value:
    """Unlike `np.eye`, it takes a size that varies, and leaves no large constant in a program."""
    return np.equal(arange(side)[:, None], arange(side))


def identity_like(a: Value) -> Value:
    ones: Value = np.where(on_diagonal(a.shape[-1]), np.ones_like(a), a.dtype.type(0))
    return ones


def diagonal_of(a: Value) -> Value:
    return np.diagonal(a, 0, -2, -1)


def from_lower(delta: Value) -> Value:
    """NumPy reads a symmetric matrix's lower triangle alone, so the whole delta goes there."""
    lower: Value = np.tril(delta)
    return lower + np.tril(delta.mT, -1)
