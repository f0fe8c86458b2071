"""The three primitives that touch a complex value. All else is done on its real parts.

As in PyTorch, the delta of `z` is `dL/d(z.real) + 1j * dL/d(z.imag)`.
"""

from dataclasses import dataclass

import numpy as np

from dlplugins.core.errors import DTypeError
from dlplugins.graph.node import Node
from dlplugins.graph.op import Dual, Tangents, Values, filled
from dlplugins.graph.op_types import Composite, Elementwise, Rule, promoted
from dlplugins.graph.spec import (
    COMPLEX64,
    PYTHON_NUMBERS,
    DType,
    Named,
    Spec,
    Value,
    is_complex,
    is_numeric,
    real_dtype,
    spec_of,
)
from dlplugins.ops.bodies import or_zeros
from dlplugins.ops.elementwise import cast


class _Linear(Elementwise):
    """Its rules change dtype, so they do not serve forward mode."""

    takes_complex = True

    def push(self, operands: Values, tangents: Tangents, params: Named, out: Node) -> Dual:
        return out, self(*map(or_zeros, tangents, map(spec_of, operands)))


def _zeros_like(x: Value) -> Value:
    return filled(spec_of(x)._replace(weak=False), 0)


def _part(function: Rule, rule: Rule) -> Elementwise:
    return _Linear(
        function, rule, dtypes=lambda z: [z.dtype, real_dtype(z.dtype)], is_weak=lambda z: z.weak
    )


def _joined_dtypes(re: Spec, im: Spec) -> list[DType]:
    dtype = np.promote_types(promoted(re, im), COMPLEX64)
    if not is_numeric(dtype):
        raise DTypeError(f"Complex layers are complex64 or complex128, not {dtype}.")
    return [real_dtype(dtype), real_dtype(dtype), dtype]


def _joined(re: Value, im: Value) -> Value:
    """Not `re + 1j * im`, in which one infinite part would spoil the other."""
    if type(re) in PYTHON_NUMBERS and type(im) in PYTHON_NUMBERS:
        return complex(re, im)  # type: ignore[return-value]
    shape = np.broadcast_shapes(np.shape(re), np.shape(im))
    out = np.empty(shape, _joined_dtypes(spec_of(re), spec_of(im))[-1])
    out.real, out.imag = re, im
    return out


real: Elementwise = _part(np.real, lambda d, out, z: joined(d, _zeros_like(d)))
imag: Elementwise = _part(np.imag, lambda d, out, z: joined(_zeros_like(d), d))
joined: Elementwise = _Linear(
    _joined,
    lambda d, *_: real(d),
    lambda d, *_: imag(d),
    name="complex",
    dtypes=_joined_dtypes,
    is_weak=lambda re, im: bool(re.weak and im.weak),
)


def on_complex(function: Rule, name: str | None = None) -> Composite:
    """A composite whose body is right for complex operands."""
    op = Composite(function, name)
    op.takes_complex = True
    return op


@on_complex
def as_pairs(z: Value) -> Value:
    """A last axis for the two parts. It is how they lie in memory, so compiled it is free."""
    return np.stack([real(z), imag(z)], -1)


@on_complex
def from_pairs(pairs: Value) -> Value:
    return joined(pairs[..., 0], pairs[..., 1])


@as_pairs.interpreted
def _(z: Value) -> Value:
    return np.asarray(z)[..., None].view(real_dtype(spec_of(z).dtype))


def real_view(x: Value) -> Value:
    """`x` itself if it is real, and else as pairs."""
    return as_pairs(x) if is_complex(spec_of(x)) else x


@dataclass(frozen=True, eq=False)
class Complex:
    """A value by its parts. A real one has no `im`, so that no work is done on zeros."""

    re: Value
    im: Value | None = None

    @classmethod
    def of(cls, z: Value) -> "Complex":
        return cls(real(z), imag(z)) if is_complex(spec_of(z)) else cls(z)

    @property
    def parts(self) -> tuple[Value, ...]:
        return (self.re,) if self.im is None else (self.re, self.im)

    @property
    def both(self) -> tuple[Value, Value]:
        if self.im is not None:
            return self.re, self.im
        return self.re, 0.0 if spec_of(self.re).weak else _zeros_like(self.re)  # type: ignore[return-value]

    def whole(self) -> Value:
        return joined(*self.both)

    def map(self, function: Rule, *others: object, **params: object) -> "Complex":
        """Applies a function that is linear in its first operand."""
        return Complex(*(function(part, *others, **params) for part in self.parts))

    def astype(self, dtype: DType) -> "Complex":
        return Complex(*(cast(part, real_dtype(dtype)) for part in self.parts))

    def conjugate(self) -> "Complex":
        return self if self.im is None else Complex(self.re, -self.im)

    def __neg__(self) -> "Complex":
        return self.map(lambda part: -part)

    def __add__(self, other: "Complex") -> "Complex":
        if self.im is None or other.im is None:
            return Complex(self.re + other.re, other.im if self.im is None else self.im)
        return Complex(self.re + other.re, self.im + other.im)

    def times(self, other: "Complex", product: Rule) -> "Complex":
        """By any product that is linear in each side."""
        if other.im is None:
            return self.map(product, other.re)
        if self.im is None:
            return Complex(product(self.re, other.re), product(self.re, other.im))
        return Complex(
            product(self.re, other.re) - product(self.im, other.im),
            product(self.re, other.im) + product(self.im, other.re),
        )

    def __mul__(self, other: "Complex") -> "Complex":
        return self.times(other, lambda a, b: a * b)
