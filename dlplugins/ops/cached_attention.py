"""Attention to the filled part of a cache, whose length is data, so that one program serves all."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from dlplugins.graph.op import filled
from dlplugins.graph.op_types import Composite
from dlplugins.graph.sizes import divides
from dlplugins.graph.spec import Spec, Value
from dlplugins.ops.attention import attention
from dlplugins.ops.blocks import fold_blocks, map_blocks
from dlplugins.ops.elementwise import cast
from dlplugins.ops.ordering import contiguous
from dlplugins.ops.scores import masked, reciprocal_of_total, running_softmax
from dlplugins.ops.shapes import positions

_TILE = 64
_MOST_QUERIES = 512
"""That share keys. A tile has all of them."""


def _last_seen(q: Value, count: Value, causal: bool) -> Value:
    """For each query, as a column."""
    queries = q.shape[-2]
    later = (queries - 1 - positions(q, shape=(queries, 1))) * causal
    return cast(count - 1 - later, np.int32)


@Composite
def cached_attention(
    q: Value, k: Value, v: Value, count: Value, *masks: Value, causal: bool, scale: float
) -> Value:
    """Only the first `count` keys exist."""
    keys = cast(positions(k, shape=(k.shape[-2],)), np.int32)
    seen = keys <= _last_seen(q, count, causal)
    hidden = masked(filled(Spec((), q.dtype), 0), [*masks, seen])
    return attention(q, k, v, hidden, is_masked=True, causal=False, scale=scale)


@cached_attention.interpreted
def _(q: Value, k: Value, v: Value, count: Value, *masks: Value, **how: object) -> Value:
    k, v = (each[..., : int(count), :] for each in (k, v))
    cropped = [each[..., : int(count)] for each in masks]
    return attention(q, k, v, *cropped, is_masked=bool(masks), **how)


def has_tiles(q: Spec, k: Spec, v: Spec) -> bool:
    sharing = q.shape[_own_axes(q, k) : -1]
    fits = (
        len(q.shape) == len(k.shape) and k.shape[:-2] == v.shape[:-2] and q.dtype.itemsize in (4, 8)
    )
    is_few = math.prod(sharing) <= _MOST_QUERIES and all(each.size for each in (q, k, v))
    return fits and is_few and divides(_TILE, k.shape[-2])


def _own_axes(q: Spec | Value, k: Spec | Value) -> int:
    """Those along which the keys differ. Grouped queries then read their keys once."""
    return len(q.shape) - 2 - (len(k.shape) > 3 and k.shape[-3] == 1)


@partial(Composite, name="tiled cached_attention", listed=False)
def in_tiles(
    q: Value, k: Value, v: Value, count: Value, *masks: Value, causal: bool, scale: float
) -> Value:
    """A tile is (queries, keys), since the queries are few."""
    rank, tiles = _own_axes(q, k), k.shape[-2] // _TILE
    last, turns = _last_seen(q, count, causal), (count + (_TILE - 1)) // _TILE
    keys = cast(positions(k, shape=(tiles, _TILE)), np.int32)

    def head(q: Value, k: Value, v: Value, *masks: Value) -> Sequence[Value]:
        q = contiguous(q * scale)

        def tile(peak: Value, total: Value, out: Value, *given: Value) -> Sequence[Value]:
            keys, k, v, *masks = given
            scores = masked(q @ k.T, [*masks, keys <= last])
            peak, total, weights, decay = running_softmax(peak, total, scores, axis=-1)
            return peak, total, out * decay + weights @ v

        rows = Spec((*q.shape[:-1], 1), q.dtype)
        out = Spec((*q.shape[:-1], v.shape[-1]), q.dtype)
        start = filled(rows, -math.inf), filled(rows, 0), filled(out, 0)
        _, total, summed = fold_blocks(tile, start, [keys, k, v, *masks], turns)
        return [summed * reciprocal_of_total(total)]

    def by_tile(mask: Value) -> Value:
        wide = np.broadcast_to(mask, (*mask.shape[:-1], k.shape[-2]))
        return contiguous(np.moveaxis(wide.reshape(*mask.shape[:-1], tiles, _TILE), -2, rank))

    cut = [each.reshape(*each.shape[:rank], tiles, _TILE, each.shape[-1]) for each in (k, v)]
    return map_blocks(head, [q, *cut, *map(by_tile, masks)], rank)[0]
