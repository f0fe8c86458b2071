"""Medians and quantiles, which sort and then pick."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from dlplugins.core.errors import ArgumentError, UnsupportedError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_value, filled
from dlplugins.graph.op_types import Composite, promoted
from dlplugins.graph.spec import FLOAT64, INT64, DType, Spec, Value, spec_of
from dlplugins.ops.checks import guarded
from dlplugins.ops.elementwise import cast, floating
from dlplugins.ops.indexing import take_along_axis
from dlplugins.ops.reductions import Axes, axes_of, count, reduced_shape
from dlplugins.ops.shapes import moveaxis, reshape, shape_of

# From a count and a probability, a position among the sorted values.
Place = Callable[[Value, Value], Value]


def _plotting(alpha: float, beta: float) -> Place:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _midpoint(n: Value, q: Value) -> Value:
    place: Value = 0.5 * (np.floor((n - 1) * q) + np.ceil((n - 1) * q))
    return place


_PICKING: dict[str, Place] = {
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
}
_METHODS: dict[str, Place] = {
    "linear": lambda n, q: (n - 1) * q,
    "averaged_inverted_cdf": lambda n, q: 0.5 * (np.ceil(n * q - 1) + np.floor(n * q)),
    "interpolated_inverted_cdf": _plotting(0, 1),
    "hazen": _plotting(0.5, 0.5),
    "weibull": _plotting(0, 0),
    "median_unbiased": _plotting(1 / 3, 1 / 3),
    "normal_unbiased": _plotting(3 / 8, 3 / 8),
    "midpoint": _midpoint,
    **_PICKING,
}


def _inexact(dtype: DType) -> DType:
    return dtype if dtype.kind == "f" else FLOAT64


def _between(ordered: Value, place: Value, last: Value, method: str, dtype: DType) -> Value:
    below = np.floor(place)
    low = take_along_axis(ordered, cast(below, INT64))
    if method in _PICKING:
        return low
    high = take_along_axis(ordered, cast(np.minimum(below + 1, last), INT64))
    low, high, share = floating(low), floating(high), cast(place - below, dtype)
    if method == "median":  # A mean, unlike a step along the difference, is right for infinities.
        return np.where(share == 0, low, 0.5 * low + 0.5 * high)
    rise = high - low
    return cast(np.where(share < 0.5, low + rise * share, high - rise * (1 - share)), dtype)


@Composite
def quantile(x: Value, q: Value, axes: Axes, keepdims: bool, method: str, skips_nan: bool) -> Value:
    shape = shape_of(q) + reduced_shape(x.shape, axes, keepdims)
    dtype = x.dtype if method in _PICKING else _inexact(promoted(spec_of(x), spec_of(q)))
    length, rows = count(x.shape, axes), math.prod(reduced_shape(x.shape, axes, False))
    if not length:
        return filled(Spec(shape, _inexact(dtype)), math.nan)
    ordered = np.sort(moveaxis(x, axes, range(-len(axes), 0)).reshape(rows, length))
    n = cast(as_value(length), FLOAT64)
    if skips_nan:  # NaN is sorted last.
        n = cast(np.maximum(np.sum(ordered == ordered, 1, keepdims=True), 1), FLOAT64)
    q = reshape(cast(q, FLOAT64), shape=(1, spec_of(q).size))
    place = _METHODS["linear" if method == "median" else method](n, q)
    # A bad `q` fails its own check, and must not fail as an index first.
    place = np.where(place >= 0, np.clip(place, 0, n - 1), 0)
    found = _between(ordered, place, n - 1, method, dtype)
    if x.dtype.kind == "f" and not skips_nan:
        found = np.where(np.isnan(ordered[:, -1:]), math.nan, found)
    return found.T.reshape(shape)


def _quantile(
    whole: int,
    skips_nan: bool,
    a: object,
    q: object,
    axis: object = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: object = None,
) -> Value:
    _refuse(out=out, weights=weights)
    if method not in _METHODS:
        raise ArgumentError(f"A quantile's `method` is one of {list(_METHODS)}, not {method!r}.")
    a, q = as_value(a), as_value(q)
    is_valid, message = (q >= 0) & (q <= whole), f"`q` must be from 0 to {whole}."
    if isinstance(q, Node):
        q = guarded(q, is_valid, error=ArgumentError, message=message)
    elif not np.all(is_valid):
        raise ArgumentError(message)
    q = q if whole == 1 else q / whole
    if method == "linear" and spec_of(q).dtype.kind != "f":
        method = "lower"  # As in NumPy, the ends of integers are integers.
    params = {"keepdims": bool(keepdims), "method": method, "skips_nan": skips_nan}
    return quantile(cast(a, spec_of(a).dtype), q, axes=axes_of(a, axis), **params)


def _median(
    skips_nan: bool,
    a: Value,
    axis: object = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Value:
    _refuse(out=out)
    params = {"keepdims": bool(keepdims), "method": "median", "skips_nan": skips_nan}
    return quantile(cast(a, a.dtype), 0.5, axes=axes_of(a, axis), **params)


def _refuse(**keywords: object) -> None:
    for name in (name for name, given in keywords.items() if given is not None):
        raise UnsupportedError(f"Medians and quantiles of layers do not support `{name}`.")


implements(np.quantile)(partial(_quantile, 1, False))
implements(np.nanquantile)(partial(_quantile, 1, True))
implements(np.percentile)(partial(_quantile, 100, False))
implements(np.nanpercentile)(partial(_quantile, 100, True))
implements(np.median)(partial(_median, False))
implements(np.nanmedian)(partial(_median, True))
