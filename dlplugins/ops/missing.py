"""Reductions that skip NaN. A value that is skipped has a derivative of 0."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dlplugins.core.errors import ArgumentError, UnsupportedError
from dlplugins.graph.dispatch import IMPLEMENTATIONS, implements
from dlplugins.graph.spec import FLOAT64, Value
from dlplugins.ops import statistics
from dlplugins.ops.checks import guarded
from dlplugins.ops.elementwise import as_dtype, cast, floating
from dlplugins.ops.statistics import freedom_lost


def _replaced(a: Value, fill: float) -> Value:
    return np.where(a == a, a, fill) if a.dtype.kind in "fc" else a


def _filling(plain: object, fill: float) -> Callable[..., Value]:
    reduce: Callable[..., Value] = IMPLEMENTATIONS[plain]
    return wraps(reduce)(lambda a, *rest, **keywords: reduce(_replaced(a, fill), *rest, **keywords))


implements(np.nansum)(_filling(np.sum, 0))
implements(np.nanprod)(_filling(np.prod, 1))
implements(np.nancumsum)(_filling(np.cumsum, 0))
implements(np.nancumprod)(_filling(np.cumprod, 1))


def _present(a: Value, axis: Any, keepdims: bool) -> Value:
    found: Value = np.sum(a == a, axis, keepdims=keepdims)
    return found


def _extreme(
    plain: Callable[..., Value], fill: float, a: Value, axis: Any = None, *, keepdims: bool = False
) -> Value:
    found = plain(_replaced(a, fill), axis, keepdims=keepdims)
    return (
        np.where(_present(a, axis, keepdims) > 0, found, math.nan) if a.dtype.kind == "f" else found
    )


def _place(
    plain: Callable[..., Value], fill: float, a: Value, axis: Any = None, *, keepdims: bool = False
) -> Value:
    found = plain(_replaced(a, fill), axis, keepdims=keepdims)
    message = f"nan{plain.__name__} met a slice that is all NaN."
    return guarded(found, _present(a, axis, keepdims) > 0, error=ArgumentError, message=message)


implements(np.nanmax)(partial(_extreme, np.max, -math.inf))
implements(np.nanmin)(partial(_extreme, np.min, math.inf))
implements(np.nanargmax)(partial(_place, np.argmax, -math.inf))
implements(np.nanargmin)(partial(_place, np.argmin, math.inf))


def _floating(a: Value, dtype: DTypeLike | None) -> Value:
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise UnsupportedError(f"A mean that skips NaN needs a floating `dtype`, not {dtype}.")
    return floating(as_dtype(a, dtype))


def _quotient(terms: Value, count: Value, axis: Any, keepdims: bool) -> Value:
    """Of a sum by a count, and NaN where there is nothing to count."""
    total = np.sum(cast(terms, FLOAT64), axis, keepdims=keepdims)
    return cast(np.where(count > 0, total / np.where(count > 0, count, 1), math.nan), terms.dtype)


@implements(np.nanmean)
def _nanmean(
    a: Value, axis: Any = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Value:
    a = _floating(a, dtype)
    return _quotient(_replaced(a, 0), _present(a, axis, keepdims), axis, keepdims)


@implements(np.nanvar)
def _nanvar(
    a: Value,
    axis: Any = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> Value:
    a = _floating(a, dtype)
    centred = np.where(a == a, a - _nanmean(a, axis, keepdims=True), 0)
    freedom = _present(a, axis, keepdims) - freedom_lost(ddof, correction)
    return _quotient(centred * centred, freedom, axis, keepdims)


implements(np.nanstd)(
    wraps(_nanvar)(lambda *arguments, **keywords: statistics.root(_nanvar(*arguments, **keywords)))
)
