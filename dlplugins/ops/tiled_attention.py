"""Attention a tile of scores at a time, by the running softmax of FlashAttention (Dao, 2023).

A tile is (keys, queries), so that all that is reduced over keys runs across whole vectors.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from dlplugins.graph.op import filled
from dlplugins.graph.op_types import Composite, broadcast_shape, bundle
from dlplugins.graph.sizes import ceil_div, divides, hint
from dlplugins.graph.spans import whole
from dlplugins.graph.spec import Shape, Spec, Value
from dlplugins.ops.blocks import fold_blocks, map_blocks
from dlplugins.ops.draws import UINT32
from dlplugins.ops.elementwise import cast
from dlplugins.ops.indexing import scatter_add
from dlplugins.ops.ordering import contiguous
from dlplugins.ops.scores import Extras, masked, reciprocal_of_total, running_softmax, shift_from
from dlplugins.ops.shapes import along, embed, positions, select

_TILE = 64
"""Its scores, their exponentials and their deltas then fit in the first-level cache."""
_FEWEST_TASKS = 8


def _cut(x: Value, axis: int, counts: Shape) -> Value:
    """Splits an axis, which is first padded with zeros to fill `counts`."""
    axis, length = axis % x.ndim, math.prod(counts)
    if length != x.shape[axis]:
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        x = embed(x, shape=shape, region=tuple(map(whole, x.shape)))
    return x.reshape(*x.shape[:axis], *counts, *x.shape[axis + 1 :])


class _Tiling:
    """Queries as (*batch, chunks, blocks, tile, ...), and keys as (*batch, 1, blocks, tile, ...).

    Chunks take turns through the blocks of queries, so that a causal mask leaves each as much work.
    """

    def __init__(
        self, q: Value, k: Value, extras: Extras, causal: bool, tile: int, is_chunked: bool
    ) -> None:
        self.batch = broadcast_shape("attention", [q.shape[:-2], k.shape[:-2]])
        self.extras, self.tile, self._anchor = extras, tile, q
        self.queries, self.keys = q.shape[-2], k.shape[-2]
        blocks, tasks = ceil_div(self.queries, tile), hint(math.prod(self.batch))
        self.chunks = min(ceil_div(_FEWEST_TASKS, tasks), hint(blocks)) if is_chunked else 1
        self._query_counts = ceil_div(blocks, self.chunks), self.chunks, tile
        self._key_counts = ceil_div(self.keys, tile), tile
        self._causal, self._has_end = causal, causal or not divides(tile, self.keys)

    def _with_batch(self, x: Value) -> Value:
        return x.reshape(*[1] * (len(self.batch) + 2 - x.ndim), *x.shape)

    def by_query(self, x: Value) -> Value:
        x = self._with_batch(x)
        return _cut(x, -2, self._query_counts if x.shape[-2] != 1 else (1, 1, 1)).swapaxes(-3, -4)

    def by_key(self, x: Value) -> Value:
        return contiguous(_cut(self._with_batch(x), -2, self._key_counts))[..., None, :, :, :]

    def joined_queries(self, x: Value) -> Value:
        return _first(x.swapaxes(-3, -4).reshape(*self.batch, -1, x.shape[-1]), self.queries)

    def joined_keys(self, x: Value) -> Value:
        x = x.sum(-4) if self.chunks > 1 else x
        return _first(x.reshape(*self.batch, -1, x.shape[-1]), self.keys)

    def details(self) -> list[Value]:
        """By query: the last key that it sees, where its draws start, and its part of any mask."""
        rows = positions(self._anchor, shape=(math.prod(self._query_counts), 1))
        last = np.minimum(rows + (self.keys - self.queries * self._causal), self.keys - 1)
        starts = positions(self._anchor, shape=(*self.batch, self.queries, 1)) * self.keys
        starts = cast(starts, UINT32) if self.extras.dropout else cast(last, np.int32)
        parts: list[Value] = [
            np.squeeze(self.by_query(x), -1) for x in (cast(last, np.int32), starts)
        ]
        for mask in self.extras.masks:
            wide = self.by_query(np.broadcast_to(mask, (*mask.shape[:-1], self.keys)))
            parts.append(contiguous(np.moveaxis(_cut(wide, -1, self._key_counts), -3, -1)))  # type: ignore[type-var]
        blocks = self._query_counts[1::-1]
        return [_stretched(each, len(self.batch), blocks) for each in parts]

    def over_keys(
        self, turn: Any, carry: Sequence[Value], q: Value, k: Value, v: Value, *details: Value
    ) -> list[Value]:
        """`turn(*carry, number, scores, dropped, k, v)` for each tile that a block of queries sees.

        `q` is (width, queries), and `dropped` applies dropout to a tile.
        """
        last, starts, *masks = details

        def tile(*given: Value) -> Sequence[Value]:
            number, keys, k, v, *masks = given[len(carry) :]
            masks += [keys[:, None] <= last] * self._has_end
            places = cast(keys, UINT32)[:, None] + cast(starts, UINT32)
            dropped = partial(self.extras.dropped, places=places)
            return turn(*given[: len(carry)], number, masked(k @ q, masks), dropped, k, v)  # type: ignore[no-any-return]

        numbers = positions(self._anchor, shape=self._key_counts[:1])
        keys = cast(positions(self._anchor, shape=self._key_counts), np.int32)
        count = _last_of(last) // self.tile + 1
        return fold_blocks(tile, carry, [numbers, keys, k, v, *masks], count)


def _first(x: Value, rows: int) -> Value:
    return select(x, region=along(x.shape, x.ndim - 2, whole(rows)))


def _last_of(x: Value) -> Value:
    return x[-1:].reshape(())


def _stretched(x: Value, at: int, extents: Shape) -> Value:
    return np.broadcast_to(x, (*x.shape[:at], *extents, *x.shape[at + len(extents) :]))


def _zeros(like: Value, *shape: int) -> Value:
    return filled(Spec(shape or like.shape, like.dtype), 0)


@partial(Composite, name="tiled attend", listed=False)
def forward(
    q: Value,
    k: Value,
    v: Value,
    *rest: Value,
    is_masked: bool,
    causal: bool,
    scale: float,
    tile: int = _TILE,
) -> Value:
    tiling = _Tiling(q, k, Extras.of(rest, is_masked), causal, tile, is_chunked=False)

    def turn(peak: Value, total: Value, out: Value, *given: Any) -> Sequence[Value]:
        _, scores, dropped, _, v = given
        peak, total, weights, decay = running_softmax(peak, total, scores, axis=0)
        return peak, total, out * decay + v.T @ dropped(weights)

    def block(q: Value, k: Value, v: Value, *details: Value) -> Sequence[Value]:
        start = (
            filled(Spec((tile,), q.dtype), -math.inf),
            _zeros(q, tile),
            _zeros(v, v.shape[-1], tile),
        )
        peak, total, out = tiling.over_keys(turn, start, contiguous(q.T * scale), k, v, *details)
        return (out * reciprocal_of_total(total)).T, shift_from(peak)[:, None], total[:, None]

    shared = [tiling.by_key(each)[..., None, :, :, :] for each in (k, v)]
    blocks = [tiling.by_query(q), *shared, *tiling.details()]
    return bundle(*map(tiling.joined_queries, map_blocks(block, blocks, len(tiling.batch) + 2)))


@partial(Composite, name="tiled attend_backward", listed=False)
def backward(
    q: Value,
    k: Value,
    v: Value,
    shift: Value,
    delta: Value,
    centre: Value,
    *rest: Value,
    is_masked: bool,
    causal: bool,
    scale: float,
    tile: int = _TILE,
) -> Value:
    tiling = _Tiling(q, k, Extras.of(rest, is_masked), causal, tile, is_chunked=True)

    def chunk(k: Value, v: Value, *by_query: Value) -> Sequence[Value]:
        def block(of_q: Value, of_k: Value, of_v: Value, *given: Value) -> Sequence[Value]:
            at, q, shift, delta, centre, *details = given
            q, delta = contiguous(q * scale), contiguous(delta)
            turned_q, turned_delta = contiguous(q.T), contiguous(delta.T)

            def turn(own: Value, of_k: Value, of_v: Value, *given: Any) -> Sequence[Value]:
                number, scores, dropped, k, v = given
                weights = np.exp(scores - shift.T)
                of_v = scatter_add(of_v, dropped(weights) @ delta, number)
                of_scores = weights * (dropped(v @ turned_delta) - centre.T)
                return own + k.T @ of_scores, scatter_add(of_k, of_scores @ q, number), of_v

            start = _zeros(turned_q), of_k, of_v
            own, of_k, of_v = tiling.over_keys(turn, start, turned_q, k, v, *details)
            return scatter_add(of_q, contiguous(own.T * scale), at), of_k, of_v

        count = by_query[0].shape[0]
        start = _zeros(by_query[0]), _zeros(k), _zeros(v)
        return fold_blocks(block, start, [positions(k, shape=(count,)), *by_query], count)

    by_query = [*map(tiling.by_query, (q, shift, delta, centre)), *tiling.details()]
    blocks = [tiling.by_key(k), tiling.by_key(v), *by_query]
    of_q, of_k, of_v = map_blocks(chunk, blocks, len(tiling.batch) + 1)
    return bundle(tiling.joined_queries(of_q), tiling.joined_keys(of_k), tiling.joined_keys(of_v))
