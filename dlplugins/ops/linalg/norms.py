"""Norms of vectors and of matrices."""

import math
from collections.abc import Sequence

import numpy as np

from dlplugins.core.errors import ShapeError, UnsupportedError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.spec import Value
from dlplugins.ops.elementwise import cast, floating
from dlplugins.ops.linalg.polar import nuclear_norm
from dlplugins.ops.linalg.spectra import singular_values
from dlplugins.ops.reductions import greatest, least
from dlplugins.ops.shapes import moveaxis, normal_axes
from dlplugins.ops.statistics import root


@implements(np.linalg.norm)
def _norm(
    x: Value, ord: float | str | None = None, axis: object = None, keepdims: bool = False
) -> Value:
    x = floating(x)
    axes: Sequence[int] = range(x.ndim) if axis is None else normal_axes(axis, x.ndim)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ShapeError(f"norm takes one axis or two, not {tuple(axes)}.")
    if ord is None or ord == (2 if len(axes) == 1 else "fro"):
        return root((x * x).sum(tuple(axes), keepdims=keepdims))
    norm = _vector_norm(np.abs(x), ord, *axes) if len(axes) == 1 else _matrix_norm(x, ord, *axes)
    return norm if keepdims else norm.squeeze(tuple(axes))


@implements(np.linalg.vector_norm)
def _as_vectors(
    x: Value, /, *, axis: object = None, keepdims: bool = False, ord: float | None = 2
) -> Value:
    x = floating(x)
    axes = tuple(range(x.ndim) if axis is None else normal_axes(axis, x.ndim))
    if ord in (2, None):
        return root((x * x).sum(axes, keepdims=keepdims))
    norm = _vector_norm(np.abs(x), ord, *axes)
    return norm if keepdims else norm.squeeze(axes)


@implements(np.linalg.matrix_norm)
def _as_matrices(x: Value, /, *, keepdims: bool = False, ord: float | str = "fro") -> Value:
    return _norm(x, ord, (-2, -1), keepdims)


def _vector_norm(sizes: Value, order: float | str, *axes: int) -> Value:
    if isinstance(order, str):
        raise UnsupportedError(f"`norm` of a vector does not take `ord={order!r}`.")
    if order == math.inf and not sizes.size:
        return sizes.sum(axes, keepdims=True)
    if math.isinf(order):
        return (greatest if order > 0 else least).over(sizes, axes, keepdims=True)
    if order == 0:
        return cast(sizes != 0, sizes.dtype).sum(axes, keepdims=True)
    powers = (sizes ** float(order)).sum(axes, keepdims=True)
    norm: Value = powers ** (1 / float(order))
    return np.where(powers == 0, 0, norm) if order > 0 else norm


def _matrix_norm(x: Value, order: float | str, rows: int, columns: int) -> Value:
    if order in ("nuc", 2, -2):
        are_last = (rows, columns) == (x.ndim - 2, x.ndim - 1)
        a = x if are_last else moveaxis(x, (rows, columns), (-2, -1))
        if isinstance(order, str):
            return np.expand_dims(nuclear_norm(a), (rows, columns))
        extreme = _vector_norm(np.abs(singular_values(a)), math.copysign(math.inf, order), -1)
        return np.expand_dims(extreme.squeeze(-1), (rows, columns))
    if isinstance(order, str) or order not in (1, -1, math.inf, -math.inf):
        raise UnsupportedError(f"`norm` of a matrix does not take `ord={order!r}`.")
    summed, compared = (columns, rows) if math.isinf(order) else (rows, columns)
    sums = np.abs(x).sum(summed, keepdims=True)
    return _vector_norm(sums, math.copysign(math.inf, order), compared)
