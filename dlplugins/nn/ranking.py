"""The largest few values of an axis, without sorting all of it."""

import math
from typing import NamedTuple

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.op import as_value
from dlplugins.graph.op_types import Composite
from dlplugins.graph.sizes import ceil_div, hint
from dlplugins.graph.spec import INT64, Value
from dlplugins.nn.convolution import per_axis
from dlplugins.ops.elementwise import cast
from dlplugins.ops.indexing import take_along_axis
from dlplugins.ops.shapes import moveaxis, normal_axis, positions, shape_of
from dlplugins.plugins.differentiable import Data, Output

_MOST_PASSES = 8
_BLOCK = 32


class TopK(NamedTuple):
    values: Output
    indices: Output


def _floor_of(keys: Value) -> float:
    return -math.inf if keys.dtype.kind == "f" else int(np.iinfo(keys.dtype).min)


def _by_passes(keys: Value, k: int) -> Value:
    """Each pass finds the best that is left. Sorting would leave native code."""
    places = cast(positions(keys, shape=keys.shape[-1:]), np.int32)
    is_left, found = places >= 0, []
    for _ in range(k):
        best = np.where(is_left, keys, _floor_of(keys)).max(-1, keepdims=True)
        is_best = is_left & (keys == best)
        found.append(np.where(is_best, places, keys.shape[-1]).min(-1, keepdims=True))
        is_left = is_left & (places != found[-1])
    return cast(np.concatenate(found, -1), INT64)


def _reversed(keys: Value) -> Value:
    """In the opposite order. Negating the least integer would overflow."""
    return -keys if keys.dtype.kind == "f" else ~keys


def _best(keys: Value, k: int) -> Value:
    *batch, length = keys.shape
    if hint(length) < 2 * _BLOCK * k or length < _BLOCK * k:
        if 0 < k <= _MOST_PASSES:
            return _by_passes(keys, k)
        return np.argsort(_reversed(keys), -1, stable=True)[..., :k]
    # The best `k` values lie in the `k` blocks that have the best maxima.
    count = ceil_div(length, _BLOCK)
    filler = np.full_like(keys, _floor_of(keys), shape=(*batch, _BLOCK))
    padded = np.concatenate([keys, filler], -1)[..., : count * _BLOCK]
    blocks = padded.reshape(*batch, count, _BLOCK)
    chosen = np.sort(_best(blocks.max(-1), k), -1)  # In order, so that the first of a tie wins.
    candidates = take_along_axis(blocks, chosen[..., None], -2).reshape(*batch, k * _BLOCK)
    within = _best(candidates, k)
    return take_along_axis(chosen, within // _BLOCK, -1) * _BLOCK + within % _BLOCK


@Composite
def _top_places(x: Value, k: int, largest: bool) -> Value:
    keys = np.where(x != x, math.inf, x) if x.dtype.kind == "f" else x
    keys = cast(keys, np.int8) if x.dtype.kind == "b" else keys
    if not k:
        return positions(x, shape=(*x.shape[:-1], 0))
    return _best(keys if largest else _reversed(keys), k)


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
    places = moveaxis(_top_places(moveaxis(x, axis, -1), k=k, largest=bool(largest)), -1, axis)
    return TopK(take_along_axis(x, places, axis), places)
