"""NumPy's functions of complex values that conjugate them or take them apart."""

import inspect
import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from dlplugins.core.errors import DTypeError
from dlplugins.graph.dispatch import IMPLEMENTATIONS, implements
from dlplugins.graph.op import as_value
from dlplugins.graph.spec import Value, is_complex, spec_of
from dlplugins.ops import einsum, linalg, ufuncs  # noqa: F401  They register what is extended here.
from dlplugins.ops.complex_parts import Complex, imag, joined, on_complex, real
from dlplugins.ops.statistics import root

Function = Callable[..., Any]


def _is_complex(x: object) -> bool:
    return is_complex(spec_of(as_value(x)))


conjugate = on_complex(lambda z: Complex.of(z).conjugate().whole(), "complex_conjugate")
conjugate.interpreted(np.conjugate)

implements(np.real)(lambda val: real(val) if _is_complex(val) else val)
implements(np.imag)(lambda val: imag(val) if _is_complex(val) else np.zeros_like(val))
implements(np.conjugate)(lambda x, /: conjugate(x) if _is_complex(x) else x)
implements(np.iscomplexobj)(lambda x: _is_complex(x))
implements(np.isrealobj)(lambda x: not _is_complex(x))
implements(np.iscomplex)(lambda x: np.imag(x) != 0)
implements(np.isreal)(lambda x: np.imag(x) == 0)


@implements(np.angle)
def _angle(z: Value, deg: bool = False) -> Value:
    angle: Value = np.arctan2(*Complex.of(z).both[::-1])
    return angle * (180 / math.pi) if deg else angle


def _extends(*functions: object) -> Callable[[Function], None]:
    """What they do if their first argument is complex. It is given their form for real ones first."""

    def register(on_complex: Function) -> None:
        for function in functions:
            implements(function)(_either(IMPLEMENTATIONS[function], on_complex))

    return register


def _either(on_real: Function, on_complex: Function) -> Function:
    first = next(iter(inspect.signature(on_real).parameters))

    @wraps(on_real)
    def either(*arguments: object, **keywords: object) -> object:
        if not arguments and first in keywords:
            arguments = (keywords.pop(first),)
        if arguments and _is_complex(arguments[0]):
            return on_complex(on_real, as_value(arguments[0]), *arguments[1:], **keywords)
        return on_real(*arguments, **keywords)

    return either


@_extends(np.vdot, np.vecdot)
def _conjugated(on_real: Function, a: Value, b: object) -> Any:
    return on_real(conjugate(a), b)


@_extends(np.var)
def _variance(on_real: Function, a: Value, *arguments: object, **keywords: object) -> Any:
    return on_real(real(a), *arguments, **keywords) + on_real(imag(a), *arguments, **keywords)


@_extends(np.std)
def _deviation(on_real: Function, a: Value, *arguments: object, **keywords: object) -> Value:
    return root(IMPLEMENTATIONS[np.var](a, *arguments, **keywords))


@_extends(np.nan_to_num)
def _each_part(on_real: Function, x: Value, *arguments: object, **keywords: object) -> Value:
    return joined(*(on_real(part, *arguments, **keywords) for part in Complex.of(x).both))


@_extends(np.isinf)
def _isinf(on_real: Function, x: Value) -> Any:
    return on_real(real(x)) | on_real(imag(x))


@_extends(np.linalg.norm)
def _norm(
    on_real: Function, x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False
) -> Any:
    is_matrix = (x.ndim if axis is None else np.size(axis)) == 2
    if is_matrix and ord in (2, -2, "nuc"):
        raise DTypeError(f"`norm` of a complex matrix does not support `ord={ord!r}`.")
    if ord not in (None, "fro" if is_matrix else 2):
        return on_real(abs(x), ord, axis, keepdims)
    # Not through `abs`, whose kink at 0 would spoil the second derivative.
    re, im = Complex.of(x).both
    return root((re * re + im * im).sum(axis, keepdims=keepdims))
