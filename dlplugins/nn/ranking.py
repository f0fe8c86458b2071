"""The largest few values of an axis, without sorting all of it."""

import math
from typing import NamedTuple

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.op import as_value, filled
from dlplugins.graph.op_types import Composite
from dlplugins.graph.sizes import ceil_div, hint
from dlplugins.graph.spans import whole
from dlplugins.graph.spec import INT64, Spec, Value
from dlplugins.nn.convolution import per_axis
from dlplugins.ops.elementwise import cast
from dlplugins.ops.indexing import take_along_axis
from dlplugins.ops.scanning import scan
from dlplugins.ops.shapes import moveaxis, normal_axis, positions, select, shape_of
from dlplugins.plugins.differentiable import Data, Output

_MOST_PASSES = 128
_BLOCK = 32


class TopK(NamedTuple):
    values: Output
    indices: Output


def _limits(keys: Value) -> tuple[float, float]:
    if keys.dtype.kind == "f":
        return -math.inf, math.inf
    return np.iinfo(keys.dtype).min, np.iinfo(keys.dtype).max


def _by_passes(keys: Value, k: int) -> Value:
    """Each pass finds the best that ranks after the last one found. A sort would call Python."""
    places = cast(positions(keys, shape=keys.shape[-1:]), np.int32)

    def step(last: tuple[Value, Value], _: None) -> tuple[tuple[Value, Value], Value]:
        is_left = (keys < last[0]) | ((keys == last[0]) & (places > last[1]))
        best = np.where(is_left, keys, _limits(keys)[0]).max(-1, keepdims=True)
        place = np.where(is_left & (keys == best), places, keys.shape[-1]).min(-1, keepdims=True)
        return (best, place), place[..., 0]

    shape = (*keys.shape[:-1], 1)
    start = filled(Spec(shape, keys.dtype), _limits(keys)[1]), filled(Spec(shape, places.dtype), -1)
    return cast(moveaxis(scan(step, start, length=k)[1], 0, -1), INT64)


def _by_sorting(keys: Value, k: int) -> Value:
    return np.argsort(_reversed(keys), -1, stable=True)[..., :k]


def _reversed(keys: Value) -> Value:
    """In the opposite order. Negating the least integer would overflow."""
    return -keys if keys.dtype.kind == "f" else ~keys


def _best(keys: Value, k: int) -> Value:
    *batch, length = keys.shape
    if hint(length) < 2 * _BLOCK * k or length < _BLOCK * k:
        return (_by_passes if k <= _MOST_PASSES else _by_sorting)(keys, k)
    # The best `k` values lie in the `k` blocks that have the best maxima.
    count = ceil_div(length, _BLOCK)
    filler = np.full_like(keys, _limits(keys)[0], shape=(*batch, _BLOCK))
    region = tuple(map(whole, (*batch, count * _BLOCK)))
    blocks = select(np.concatenate([keys, filler], -1), region=region).reshape(
        *batch, count, _BLOCK
    )
    chosen = np.sort(_best(blocks.max(-1), k), -1)  # In order, so that the first of a tie wins.
    candidates = take_along_axis(blocks, chosen[..., None], -2).reshape(*batch, k * _BLOCK)
    within = _best(candidates, k)
    return take_along_axis(chosen, within // _BLOCK, -1) * _BLOCK + within % _BLOCK


@Composite
def _top_places(keys: Value, k: int) -> Value:
    """Of the `k` largest along the last axis, which holds no NaN."""
    return _best(keys, k) if k and keys.size else filled(Spec((*keys.shape[:-1], k), INT64), 0)


_top_places.interpreted(_by_sorting)
_top_places.differentiable = False


def topk(input: Data, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """The `k` largest or smallest values along `axis`, and their indices. They are always sorted.

    Of values that tie, the first comes first. NaN counts as infinity.
    """
    x, (k,) = as_value(input), per_axis("k", k, 1, 0)
    if not shape_of(x):
        raise ShapeError("topk needs an axis to choose from, and a scalar has none.")
    axis = normal_axis(axis, x.ndim)
    if k > x.shape[axis]:
        raise ArgumentError(f"topk cannot take {k} values from axis {axis} of {x.shape}.")
    keys = moveaxis(cast(x, np.int8) if x.dtype.kind == "b" else x, axis, -1)
    keys = np.where(keys != keys, math.inf, keys) if x.dtype.kind == "f" else keys
    places = moveaxis(_top_places(keys if largest else _reversed(keys), k=k), -1, axis)
    return TopK(take_along_axis(x, places, axis), places)
