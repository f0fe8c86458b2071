"""Convolution, as a contraction over windows with the channels last, and its two transposes.

An image is (batch, *space, groups, channels), and a kernel is (inputs, *space, groups, outputs).
Each of the three is linear in both operands, and has the other two for its derivatives.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dlplugins.graph.op import filled
from dlplugins.graph.op_types import Composite, LazyDeltas
from dlplugins.graph.sizes import ceil_div, smaller
from dlplugins.graph.spans import span, whole
from dlplugins.graph.spec import Shape, Spec, Value
from dlplugins.ops.ordering import contiguous
from dlplugins.ops.products import contract, letters
from dlplugins.ops.shapes import embed, interleave, select, transpose, windows

Steps = tuple[int, ...]
_MOST_PHASES_APART = 4


class Slide(NamedTuple):
    """How a window moves along one axis of space."""

    stride: int
    dilation: int
    before: int
    after: int
    """The zeros at each end. A negative number crops."""

    def windows(self, length: int, size: int) -> int:
        """How many windows of a size fit."""
        reach = (size - 1) * self.dilation + 1
        return (self.before + length + self.after - reach) // self.stride + 1


Slides = tuple[Slide, ...]


def framed(x: Value, starts: Sequence[int], space: Sequence[int]) -> Value:
    """An image on a canvas of zeros, from `starts`. What falls outside is cropped."""
    rank = len(space)
    taken, placed = list(map(whole, x.shape)), list(map(whole, x.shape))
    for axis, (start, length) in enumerate(zip(starts, space, strict=True), 1):
        skipped, first = max(-start, 0), max(start, 0)
        count = smaller(x.shape[axis] - skipped, length - first)
        if count <= 0:
            return filled(Spec((x.shape[0], *space, *x.shape[rank + 1 :]), x.dtype), 0)
        taken[axis], placed[axis] = span(skipped, count), span(first, count)
    if taken != list(map(whole, x.shape)):
        x = select(x, region=tuple(taken))
    shape = (x.shape[0], *space, *x.shape[rank + 1 :])
    return x if x.shape == shape else embed(x, shape=shape, region=tuple(placed))


def patches(x: Value, sizes: Shape, slides: Slides) -> Value:
    """The windows of a padded image. Positions within them are the last axes."""
    space = [n + each.before + each.after for n, each in zip(x.shape[1:], slides, strict=False)]
    pairs = enumerate(zip(sizes, slides, strict=True), 1)
    sliding = tuple((axis, size, each.stride, each.dilation) for axis, (size, each) in pairs)
    return windows(framed(x, [each.before for each in slides], space), windows=sliding)


def _labels(rank: int) -> tuple[str, str, str]:
    """Of the windows, the kernel and the result."""
    space, within = letters(rank), letters(rank, start=rank)
    return f"n{space}gc{within}", f"c{within}go", f"n{space}go"


def as_stored(kernel: Value) -> Value:
    """A kernel whose memory is in the order of a weight's: (groups, outputs, inputs, *space)."""
    ends = (kernel.ndim - 2, kernel.ndim - 1)
    stored = contiguous(np.moveaxis(kernel, ends, (0, 1)))  # type: ignore[type-var]
    return np.moveaxis(stored, (0, 1), ends)  # type: ignore[type-var]


@Composite
def correlate(x: Value, kernel: Value, slides: Slides) -> Value:
    if kernel.shape[-2] > 1:  # Vectors may run across the groups.
        kernel = contiguous(kernel)
    return contract(patches(x, kernel.shape[1:-2], slides), kernel, labels=_labels(len(slides)))


@Composite
def correlate_kernel(x: Value, delta: Value, slides: Slides, sizes: Shape) -> Value:
    """The delta of the kernel."""
    of_windows, of_kernel, of_result = _labels(len(slides))
    out = contract(patches(x, sizes, slides), delta, labels=(of_windows, of_result, of_kernel))
    return as_stored(out) if math.prod(sizes) > 1 else out


@Composite
def correlate_transposed(delta: Value, kernel: Value, slides: Slides, shape: Shape) -> Value:
    """The delta of an image whose space is `shape`. It multiplies no zeros between the deltas."""
    pairs = zip(kernel.shape[1:-2], slides, strict=True)
    is_uneven = any(size % each.stride for size, each in pairs)
    phases = math.prod(each.stride for each in slides)
    is_dilated = any(each.dilation > 1 for each in slides)
    apart = phases == 1 or is_dilated or (is_uneven and phases <= _MOST_PHASES_APART)
    return (_phases_apart if apart else _phases_as_channels)(delta, kernel, slides, shape)


def _in_space(x: Value, spans: Sequence[range]) -> Value:
    return select(x, region=(whole(x.shape[0]), *spans, *map(whole, x.shape[-2:])))


def _swap_ends(x: Value) -> Value:
    return transpose(x, axes=(x.ndim - 1, *range(1, x.ndim - 1), 0))


class _Phase(NamedTuple):
    """The places of an axis that are alike modulo its stride: the taps that reach them, and how."""

    taps: range
    first: int
    """Which delta the first of those taps takes to the first of the places."""
    dilation: int

    @classmethod
    def of(cls, phase: int, size: int, slide: Slide) -> "_Phase | None":
        stride, dilation, before, _ = slide
        common = math.gcd(stride, dilation)
        taps = [k for k in range(size) if (phase + before - k * dilation) % stride == 0]
        if not taps:
            return None
        first = (phase + before - taps[-1] * dilation) // stride
        return cls(span(taps[-1], len(taps), -stride // common), first, dilation // common)

    @property
    def halo(self) -> int:
        return (len(self.taps) - 1) * self.dilation


def _phases_apart(delta: Value, kernel: Value, slides: Slides, shape: Shape) -> Value:
    """One correlation for each phase of the strides."""
    counts = [ceil_div(n, each.stride) for n, each in zip(shape, slides, strict=True)]
    by_axis = [
        [_Phase.of(phase, size, each) for phase in range(each.stride)]
        for size, each in zip(kernel.shape[1:-2], slides, strict=True)
    ]
    # Every phase reads a part of the same canvas.
    lows = [min(x.first for x in phases if x) for phases in by_axis]
    highs = [max(x.first + x.halo for x in phases if x) for phases in by_axis]
    space = [n + high - low for n, low, high in zip(counts, lows, highs, strict=True)]
    spec = Spec((delta.shape[0], *counts, kernel.shape[-2], kernel.shape[0]), delta.dtype)

    def part(chosen: Sequence[_Phase | None]) -> Value:
        phases = [each for each in chosen if each]
        if len(phases) < len(chosen):
            return filled(spec, 0)
        taps = _swap_ends(_in_space(kernel, [each.taps for each in phases]))
        if math.prod(map(len, by_axis)) == 1:
            axes = zip(phases, space, delta.shape[1:], strict=False)
            own = [Slide(1, x.dilation, -x.first, n + x.first - given) for x, n, given in axes]
            return correlate(delta, taps, slides=tuple(own))
        axes_of_canvas = zip(phases, lows, counts, strict=True)
        spans = [span(x.first - low, n + x.halo) for x, low, n in axes_of_canvas]
        canvas = _in_space(framed(delta, [-low for low in lows], space), spans)
        return correlate(canvas, taps, slides=tuple(Slide(1, x.dilation, 0, 0) for x in phases))

    parts = list(map(part, itertools.product(*by_axis)))
    if len(parts) == 1:
        return parts[0]
    woven = interleave(*parts, strides=(1, *map(len, by_axis), 1, 1))
    return framed(woven, [0] * len(shape), shape)


def _phases_as_channels(delta: Value, kernel: Value, slides: Slides, shape: Shape) -> Value:
    """One correlation, of which each phase of the strides is some of the channels."""
    rank, (inputs, *sizes, groups, outputs) = len(slides), kernel.shape
    strides = [each.stride for each in slides]
    taps = [ceil_div(size, stride) for size, stride in zip(sizes, strides, strict=True)]
    pairs = list(zip(taps, strides, strict=True))
    split = framed(kernel, [0] * rank, [math.prod(pair) for pair in pairs])
    split = split.reshape(inputs, *sum(pairs, ()), groups, outputs)
    of_taps, of_phases, last = range(1, 2 * rank, 2), range(2, 2 * rank + 1, 2), split.ndim - 1
    phased = transpose(split, axes=(last, *of_taps, last - 1, *of_phases, 0))
    phased = phased.reshape(outputs, *taps, groups, math.prod(strides) * inputs)
    skipped, cropped = zip(*(divmod(each.before, each.stride) for each in slides), strict=True)
    counts = list(map(ceil_div, map(sum, zip(cropped, shape, strict=True)), strides))
    starts = [n - 1 - skip for n, skip in zip(taps, skipped, strict=True)]
    canvas = framed(delta, starts, [count + n - 1 for count, n in zip(counts, taps, strict=True)])
    flipped = _in_space(phased, [span(n - 1, n, -1) for n in taps])
    dense = correlate(canvas, flipped, slides=(Slide(1, 1, 0, 0),) * rank)
    dense = dense.reshape(*dense.shape[:-1], *strides, inputs)
    woven = [axis for at in range(1, rank + 1) for axis in (at, rank + 1 + at)]
    lengths = [n * stride for n, stride in zip(counts, strides, strict=True)]
    joined = transpose(dense, axes=(0, *woven, rank + 1, 2 * rank + 2))
    joined = joined.reshape(delta.shape[0], *lengths, groups, inputs)
    return framed(joined, [-each for each in cropped], shape)


correlate.linear = correlate_kernel.linear = correlate_transposed.linear = 2


def _of_image(delta: Value, kernel: Value, x: Value, slides: Slides) -> Value:
    return correlate_transposed(delta, kernel, slides=slides, shape=x.shape[1:-2])


def _of_kernel(x: Value, delta: Value, kernel: Value, slides: Slides) -> Value:
    return correlate_kernel(x, delta, slides=slides, sizes=kernel.shape[1:-2])


@correlate.derivative
def _(delta: Value, out: Value, x: Value, kernel: Value, slides: Slides) -> LazyDeltas:
    return [
        lambda: _of_image(delta, kernel, x, slides),
        lambda: _of_kernel(x, delta, kernel, slides),
    ]


@correlate_transposed.derivative
def _(x: Value, out: Value, delta: Value, kernel: Value, slides: Slides, **_: Any) -> LazyDeltas:
    return [
        lambda: correlate(x, kernel, slides=slides),
        lambda: _of_kernel(x, delta, kernel, slides),
    ]


@correlate_kernel.derivative
def _(kernel: Value, out: Value, x: Value, delta: Value, slides: Slides, **_: Any) -> LazyDeltas:
    return [
        lambda: _of_image(delta, kernel, x, slides),
        lambda: correlate(x, kernel, slides=slides),
    ]
