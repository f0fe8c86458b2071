"""Sums and maxima over the windows of (batch, *space, channels).

Their derivatives gather: each place asks the few windows that hold it, and nothing is scattered.
"""

import math
from functools import reduce
from typing import Any

import numpy as np

from dlplugins.graph.op import filled
from dlplugins.graph.op_types import Composite, LazyDeltas
from dlplugins.graph.sizes import ceil_div
from dlplugins.graph.spec import BOOL, Shape, Spec, Value
from dlplugins.ops.convolution import Slides, Steps, framed, patches
from dlplugins.ops.elementwise import stop_gradient
from dlplugins.ops.reductions import greatest, least, total
from dlplugins.ops.shapes import windows

_NO_TAP = -1


def _within(x: Value) -> Steps:
    """The axes that `patches` adds."""
    return tuple(range(x.ndim, 2 * x.ndim - 2))


def _numbered(sizes: Shape) -> np.ndarray:
    return np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)


class _Holders:
    """For each place of an input, the windows that may hold it.

    The axes are the batch, a count and a phase of the stride for each axis of space, the channels,
    and one for the windows along each axis of space.
    """

    def __init__(self, space: Shape, sizes: Shape, slides: Slides) -> None:
        self._space, self._slides, self._rank = space, slides, len(space)
        reaches = [(n - 1) * each.dilation + 1 for n, each in zip(sizes, slides, strict=True)]
        self._depths = [ceil_div(n, x.stride) for n, x in zip(reaches, slides, strict=True)]
        pairs = [(depth, x.stride) for depth, x in zip(self._depths, slides, strict=True)]
        taps = np.full([math.prod(pair) for pair in pairs], _NO_TAP, np.int32)
        taps[tuple(slice(0, n, x.dilation) for n, x in zip(reaches, slides, strict=True))] = (
            _numbered(sizes)
        )
        by_phase = taps.reshape(sum(pairs, ())).transpose(
            *range(1, 2 * self._rank, 2), *range(0, 2 * self._rank, 2)
        )
        shape = (1, *(n for x in slides for n in (1, x.stride)), 1, *self._depths)
        self.taps = np.flip(by_phase, tuple(range(self._rank, 2 * self._rank))).reshape(shape)
        """Which tap of each window the place is, if any."""

    def of(self, pooled: Value) -> Value:
        """The value that each window has."""
        starts, canvas = [], []
        for n, depth, (stride, _, before, _) in zip(
            self._space, self._depths, self._slides, strict=True
        ):
            starts.append(depth - 1 - before // stride)
            canvas.append(ceil_div(before % stride + n, stride) + depth - 1)
        sliding = tuple((axis, depth, 1, 1) for axis, depth in enumerate(self._depths, 1))
        held = windows(framed(pooled, starts, canvas), windows=sliding)
        return np.expand_dims(held, tuple(range(2, 2 * self._rank + 1, 2)))

    def added(self, terms: Value) -> Value:
        sums = total(terms, axes=tuple(range(terms.ndim - self._rank, terms.ndim)), keepdims=False)
        space = [math.prod(sums.shape[at : at + 2]) for at in range(1, 2 * self._rank, 2)]
        starts = [-(each.before % each.stride) for each in self._slides]
        return framed(sums.reshape(sums.shape[0], *space, sums.shape[-1]), starts, self._space)


@Composite
def window_sums(x: Value, sizes: Shape, slides: Slides) -> Value:
    return total(patches(x, sizes, slides), axes=_within(x), keepdims=False)


window_sums.linear = 1


@window_sums.derivative
def _(delta: Value, out: Value, x: Value, sizes: Shape, slides: Slides) -> LazyDeltas:
    holders = _Holders(x.shape[1:-1], sizes, slides)
    return [holders.added(np.where(holders.taps != _NO_TAP, holders.of(delta), 0))]


def _candidates(x: Value, sizes: Shape, slides: Slides) -> tuple[Value, list[Value]]:
    """The windows, and where they lie within the input, unless they do so everywhere."""
    ones = filled(Spec((1, *x.shape[1:-1], 1), BOOL), True)
    is_padded = any(each.before or each.after for each in slides)
    return patches(x, sizes, slides), [patches(ones, sizes, slides)] if is_padded else []


def _maxima(x: Value, sizes: Shape, slides: Slides) -> Value:
    values, inside = _candidates(x, sizes, slides)
    values = np.where(inside[0], values, -math.inf) if inside else values
    return greatest(values, axes=_within(x), keepdims=False)


@Composite
def _taken_at(x: Value, maxima: Value, taps: Value, sizes: Shape, slides: Slides) -> Value:
    """`maxima`, which are the values of `x` at those taps of its windows."""
    return maxima


@_taken_at.derivative
def _(delta: Value, out: Value, x: Value, maxima: Value, taps: Value, **window: Any) -> LazyDeltas:
    holders = _Holders(x.shape[1:-1], **window)
    is_taken = holders.of(taps) == holders.taps
    return [holders.added(np.where(is_taken, holders.of(delta), 0)), None, None]


@Composite
def window_maxima(x: Value, sizes: Shape, slides: Slides) -> Value:
    """The first of equal values is the one that is taken, and its tap is all that is kept."""
    fixed = stop_gradient(x)
    maxima, (values, inside) = _maxima(fixed, sizes, slides), _candidates(fixed, sizes, slides)
    is_greatest = (values == np.expand_dims(maxima, _within(x))) | (values != values)
    chosen = np.where(
        reduce(np.bitwise_and, inside, is_greatest), _numbered(sizes), math.prod(sizes)
    )
    taps = least(chosen, axes=_within(x), keepdims=False)
    return _taken_at(x, maxima, taps, sizes=sizes, slides=slides)


window_maxima.interpreted(_maxima)
