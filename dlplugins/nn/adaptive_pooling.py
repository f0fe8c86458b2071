"""Pooling to a given size. Output `i` of `m` covers `i * n / m` to `(i + 1) * n / m`, rounded out."""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from dlplugins.core.errors import ShapeError
from dlplugins.graph.op_types import Composite, LazyDeltas
from dlplugins.graph.sizes import divides, hint, varies
from dlplugins.graph.spec import Value
from dlplugins.nn.convolution import per_axis
from dlplugins.ops.elementwise import cast, floating
from dlplugins.ops.indexing import gather
from dlplugins.ops.shapes import arange, moveaxis, positions
from dlplugins.plugins.differentiable import Data, Ints, Output

# None keeps the length of an axis.
OutputSize: TypeAlias = Ints | Sequence[int | None]


@Composite
def _first_maximum(x: Value, axis: int) -> Value:
    """Of values that tie, the first takes the delta."""
    return np.max(x, axis)  # type: ignore[no-any-return]


@_first_maximum.derivative
def _(delta: Value, out: Value, x: Value, axis: int) -> LazyDeltas:
    places = positions(x, shape=(x.shape[axis], *[1] * (x.ndim - axis - 1)))
    is_first = cast(places, np.int32) == cast(np.argmax(x, axis, keepdims=True), np.int32)
    return [np.where(is_first, np.expand_dims(delta, axis), 0)]


def _bounds(old: int, length: int) -> tuple[Value, Value]:
    """The first and the last place of each window."""
    outputs = arange(length)
    return outputs * old // length, ((outputs + 1) * old - 1) // length


def _longest(old: int, length: int) -> int:
    """A length that no window passes."""
    if not varies(length):
        return (old + 2 * length - 2) // length
    # Nothing can be divided by a size that varies, but it can be compared.
    ratios = itertools.count(hint(old) // hint(length) + 1)
    return 1 + next(times for times in ratios if old <= times * length)


def _windows(x: Value, axis: int, length: int) -> tuple[Value, Value]:
    """(taps, length, *other axes), and which of those count: a short window repeats its end."""
    firsts, lasts = _bounds(x.shape[axis], length)
    places = firsts + arange(_longest(x.shape[axis], length))[:, None]
    taps = gather(moveaxis(x, axis, 0), np.minimum(places, lasts))
    return taps, (places <= lasts)[(..., *[None] * (x.ndim - 1))]


@Composite
def _adaptive_sums(x: Value, axis: int, length: int) -> Value:
    taps, counts = _windows(x, axis, length)
    return moveaxis(np.where(counts, taps, 0).sum(0), 0, axis)


_adaptive_sums.linear = 1


@_adaptive_sums.derivative
def _(delta: Value, out: Value, x: Value, axis: int, length: int) -> LazyDeltas:
    """The windows that hold a place are its own window on the way back, so nothing is scattered."""
    return [_adaptive_sums(delta, axis=axis, length=x.shape[axis])]


@Composite
def _adaptive_pool(x: Value, axis: int, length: int, is_max: bool) -> Value:
    """One axis becomes `length` long."""
    old = x.shape[axis]
    if divides(length, old):
        tiles = x.reshape(*x.shape[:axis], length, old // length, *x.shape[axis + 1 :])
        if is_max:
            return _first_maximum(tiles, axis=axis + 1)
        return tiles.sum(axis + 1) / (old // length)
    if is_max:
        return moveaxis(_first_maximum(_windows(x, axis, length)[0], axis=0), 0, axis)
    firsts, lasts = _bounds(old, length)
    counts = cast(lasts - firsts + 1, x.dtype)[(..., *[None] * (x.ndim - axis - 1))]
    return _adaptive_sums(x, axis=axis, length=length) / counts


def adapted(x: Value, lengths: Sequence[int], is_max: bool = False) -> Value:
    """Pools the last axes."""
    pairs = list(enumerate(lengths, x.ndim - len(lengths)))
    # The last axis is the slow one. But a tie falls to the first in C order only if it goes first.
    for axis, length in reversed(pairs) if is_max else pairs:
        if x.shape[axis] < 1:
            raise ShapeError(f"Adaptive pooling has nothing to pool in axis {axis} of {x.shape}.")
        x = _adaptive_pool(x, axis=axis, length=length, is_max=is_max)
    return x


def _pooled(rank: int, input: Data, output_size: OutputSize, is_max: bool) -> Value:
    x = floating(input)
    if x.ndim not in (rank + 1, rank + 2):
        raise ShapeError(
            f"Pooling in {rank}d needs (batch, channels) and {rank} more axes, not {x.shape}."
        )
    given: object = output_size
    if isinstance(given, Sequence) and len(given) == rank:
        given = [old if n is None else n for n, old in zip(given, x.shape[-rank:], strict=True)]
    return adapted(x, per_axis("output_size", given, rank, 1), is_max)


def adaptive_avg_pool1d(input: Data, output_size: OutputSize) -> Output:
    return _pooled(1, input, output_size, is_max=False)


def adaptive_avg_pool2d(input: Data, output_size: OutputSize) -> Output:
    return _pooled(2, input, output_size, is_max=False)


def adaptive_avg_pool3d(input: Data, output_size: OutputSize) -> Output:
    return _pooled(3, input, output_size, is_max=False)


def adaptive_max_pool1d(input: Data, output_size: OutputSize) -> Output:
    return _pooled(1, input, output_size, is_max=True)


def adaptive_max_pool2d(input: Data, output_size: OutputSize) -> Output:
    return _pooled(2, input, output_size, is_max=True)


def adaptive_max_pool3d(input: Data, output_size: OutputSize) -> Output:
    return _pooled(3, input, output_size, is_max=True)
