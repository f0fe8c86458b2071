"""Sums, means and maxima of bags of embeddings."""

import numpy as np

from dlplugins.core.errors import ArgumentError, DTypeError, ShapeError
from dlplugins.graph.op import as_value, filled
from dlplugins.graph.op_types import Composite
from dlplugins.graph.spec import INT64, Spec, Value
from dlplugins.ops.checks import bounded, guarded
from dlplugins.ops.elementwise import cast, floating, stop_gradient
from dlplugins.ops.indexing import gather, scatter
from dlplugins.ops.scanning import scan
from dlplugins.ops.shapes import positions, shape_of
from dlplugins.plugins.differentiable import Data, Output

_BAD_OFFSETS = (
    "The `offsets` of embedding_bag must start at 0, never fall, and not pass the number of tokens."
)


def _looked_up(
    table: Value, tokens: Value, scales: tuple[Value, ...], padding_idx: int | None
) -> tuple[Value, Value, Value]:
    """The tokens as safe indices, which of them count, and their rows: zeros if they do not."""
    tokens = bounded(tokens, size=table.shape[0], wraps=False, noun="token")
    rows, counts = gather(table, tokens), tokens != (-1 if padding_idx is None else padding_idx)
    rows = rows * cast(scales[0], table.dtype)[..., None] if scales else rows
    return tokens, counts, rows if padding_idx is None else np.where(counts[..., None], rows, 0)


def _entries(table: Value, winners: Value, is_found: Value) -> Value:
    """Each column of a bag from the row of its own token."""
    return np.where(is_found, gather(table, winners, positions(table, shape=table.shape[1:])), 0)


@Composite
def _equal_bags(
    table: Value, tokens: Value, *scales: Value, mode: str, padding_idx: int | None
) -> Value:
    tokens, counts, rows = _looked_up(table, tokens, scales, padding_idx)
    sizes = counts.sum(1, keepdims=True)
    if mode == "max" and tokens.size:
        # Padding stands in for the bag's first real token, so that it beats not even -inf.
        bags = positions(tokens, shape=sizes.shape)
        tokens = np.where(counts, tokens, gather(tokens, bags, np.argmax(counts, 1, keepdims=True)))
        best = np.argmax(gather(stop_gradient(table), tokens), 1)
        return _entries(table, gather(tokens, bags, best), sizes > 0)
    sums: Value = rows.sum(1)
    return sums / cast(np.maximum(sizes, 1), table.dtype) if mode == "mean" else sums


def _running_winners(rows: Value, tokens: Value, counts: Value, begins: Value) -> Value:
    """After each token, and for each column: the token that leads its bag, or -1."""

    def step(held: tuple[Value, Value], item: tuple[Value, ...]) -> tuple[object, Value]:
        (best, winner), (row, token, is_counted, is_first) = held, item
        winner = np.where(is_first, -1, winner)
        wins = is_counted & ((winner < 0) | (row > best) | (row != row))
        winner = np.where(wins, token, winner)
        return (np.where(wins, row, best), winner), winner

    start = filled(Spec(rows.shape[1:], rows.dtype), 0), filled(Spec(rows.shape[1:], INT64), -1)
    winners: Value = scan(step, start, (stop_gradient(rows), tokens, counts, begins))[1]
    return winners


@Composite
def _ragged_bags(
    table: Value,
    tokens: Value,
    offsets: Value,
    *scales: Value,
    mode: str,
    padding_idx: int | None,
    has_end: bool,
) -> Value:
    (length,), width = tokens.shape, table.shape[1]
    edges: Value = np.concatenate([cast(offsets, INT64), filled(Spec((1,), INT64), 1) * length])
    is_valid = (edges[:-1] <= edges[1:]) & (edges[:1] == 0)
    edges = guarded(edges, is_valid, error=ArgumentError, message=_BAD_OFFSETS)
    # Native code goes on after a failed check, so each index must still be safe.
    edges = np.clip(edges, 0, length)
    starts, ends = edges[:-1], edges[1:]
    count = offsets.shape[0] - has_end
    if not length:
        return filled(Spec((count, width), table.dtype), 0)
    tokens, counts, rows = _looked_up(table, tokens, scales, padding_idx)
    begun = scatter(np.ones_like(starts), starts, shape=(length + 1,))[:length]
    if mode == "max":
        running = _running_winners(rows, tokens, counts, begun > 0)
        winners = gather(running, np.maximum(ends - 1, 0))
        is_found = (winners >= 0) & (starts < ends)[:, None]
        out = _entries(table, np.maximum(winners, 0), is_found)
    else:
        bags = np.maximum(np.cumsum(begun) - 1, 0)
        out = scatter(rows, bags, shape=(offsets.shape[0], width))
        if mode == "mean":
            sizes = scatter(cast(counts, table.dtype), bags, shape=offsets.shape)
            out = out / np.maximum(sizes, 1)[:, None]
    return out[:count] if has_end else out


def embedding_bag(
    input: Data,
    weight: Data,
    offsets: Data | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Data | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Output:
    """The "sum", "mean" or "max" of the rows of `weight` in each bag. An empty bag gives zeros.

    `input` is (bags, tokens); or it is flat, and `offsets` says where each bag starts.
    """
    tokens, table = as_value(input), floating(weight)
    if mode not in ("sum", "mean", "max"):
        raise ArgumentError(f'`mode` must be "sum", "mean" or "max", not {mode!r}.')
    if table.ndim != 2 or len(shape_of(tokens)) != (2 if offsets is None else 1):
        raise ShapeError(
            "embedding_bag needs tokens of (bags, length), or flat ones with `offsets`, and then a "
            f"weight of (count, width), not {shape_of(tokens)} and {table.shape}."
        )
    scales = [] if per_sample_weights is None else [floating(per_sample_weights)]
    if scales and mode != "sum":
        raise ArgumentError(f'`per_sample_weights` needs the mode "sum", not {mode!r}.')
    if scales and scales[0].shape != tokens.shape:
        raise ShapeError(
            f"`per_sample_weights` must have the tokens' shape {tokens.shape}, not {scales[0].shape}."
        )
    if padding_idx is not None:
        padding_idx = int(bounded(padding_idx, size=len(table), wraps=True, noun="padding_idx"))
    if offsets is None:
        return _equal_bags(table, tokens, *scales, mode=mode, padding_idx=padding_idx)
    starts = as_value(offsets)
    if len(shape_of(starts)) != 1 or starts.size < 1:
        raise ShapeError(
            f"`offsets` must list where each bag starts, not be of {shape_of(starts)}."
        )
    if starts.dtype.kind not in "iu":
        raise DTypeError(f"`offsets` must be integers, not {starts.dtype}.")
    options = {"mode": mode, "padding_idx": padding_idx, "has_end": bool(include_last_offset)}
    return _ragged_bags(table, tokens, starts, *scales, **options)
