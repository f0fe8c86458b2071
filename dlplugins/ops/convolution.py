"""Convolution, as a contraction over windows with the channels last."""

import math
from collections.abc import Sequence

from dlplugins.graph.op_types import Composite, LazyDeltas
from dlplugins.graph.sizes import ceil_div, smaller
from dlplugins.graph.spans import span, whole
from dlplugins.graph.spec import Shape, Value
from dlplugins.ops.products import contract, letters
from dlplugins.ops.shapes import embed, select, transpose, windows

Steps = tuple[int, ...]


@Composite
def correlate(x: Value, kernel: Value, strides: Steps, dilations: Steps) -> Value:
    """Slides a kernel over `x`, with no padding. Both derivatives are correlations too.

    `x` is (batch, *space, groups, inputs), `kernel` is (inputs, *space, groups, outputs), and
    the result is (batch, *space, groups, outputs).
    """
    rank = len(strides)
    space, within = letters(rank), letters(rank, start=rank)
    sliding = zip(range(1, rank + 1), kernel.shape[1:-2], strides, dilations, strict=True)
    labels = (f"n{space}gc{within}", f"c{within}go", f"n{space}go")
    return contract(windows(x, windows=tuple(sliding)), kernel, labels=labels)


correlate.linear = 2


def _swap_ends(x: Value) -> Value:
    return transpose(x, axes=(x.ndim - 1, *range(1, x.ndim - 1), 0))


def _in_space(x: Value, spans: Sequence[range]) -> tuple[range, ...]:
    return (whole(x.shape[0]), *spans, *map(whole, x.shape[-2:]))


def _flipped(x: Value) -> Value:
    return select(x, region=_in_space(x, [span(n - 1, n, -1) for n in x.shape[1:-2]]))


def _placed(x: Value, space: Sequence[int], spans: Sequence[range]) -> Value:
    return embed(x, shape=(x.shape[0], *space, *x.shape[-2:]), region=_in_space(x, spans))


def _resized(x: Value, space: Sequence[int]) -> Value:
    """Cropped or padded with zeros at the far end of each axis of space."""
    common = [whole(smaller(*pair)) for pair in zip(x.shape[1:-2], space, strict=True)]
    x = select(x, region=_in_space(x, common))
    return x if x.shape[1:-2] == tuple(space) else _placed(x, space, common)


def _by_phases(delta: Value, kernel: Value, shape: Shape, strides: Steps) -> Value:
    """The input's delta under a stride. Each phase of the stride becomes channels of one dense
    correlation, which so multiplies no zeros between the deltas.
    """
    rank, (inputs, *sizes, groups, outputs) = len(strides), kernel.shape
    taps = [ceil_div(size, stride) for size, stride in zip(sizes, strides, strict=True)]
    pairs = list(zip(taps, strides, strict=True))
    split = _resized(kernel, [math.prod(pair) for pair in pairs])
    split = split.reshape(inputs, *sum(pairs, ()), groups, outputs)
    of_taps, of_phases, last = range(1, 2 * rank, 2), range(2, 2 * rank + 1, 2), split.ndim - 1
    phased = transpose(split, axes=(last, *of_taps, last - 1, *of_phases, 0))
    phased = phased.reshape(outputs, *taps, groups, math.prod(strides) * inputs)
    counts = delta.shape[1:-2]
    spans = [span(n - 1, count) for n, count in zip(taps, counts, strict=True)]
    space = [each.stop + each.start for each in spans]
    padded, ones = _placed(delta, space, spans), (1,) * rank
    dense = correlate(padded, _flipped(phased), strides=ones, dilations=ones)
    dense = dense.reshape(*dense.shape[:-1], *strides, inputs)
    woven = [axis for at in range(1, rank + 1) for axis in (at, rank + 1 + at)]
    lengths = [n * stride for n, stride in zip(dense.shape[1:], strides, strict=False)]
    joined = transpose(dense, axes=(0, *woven, rank + 1, 2 * rank + 2))
    return _resized(joined.reshape(delta.shape[0], *lengths, groups, inputs), shape[1:-2])


@correlate.derivative
def _(
    delta: Value, out: Value, x: Value, kernel: Value, strides: Steps, dilations: Steps
) -> LazyDeltas:
    sizes = kernel.shape[1:-2]

    def of_input() -> Value:
        if max(strides) > 1 and max(dilations) == 1:
            return _by_phases(delta, kernel, x.shape, strides)
        halos = [(size - 1) * dilation for size, dilation in zip(sizes, dilations, strict=True)]
        space = [extent + halo for extent, halo in zip(x.shape[1:-2], halos, strict=True)]
        by_axis = zip(halos, out.shape[1:-2], strides, strict=True)
        spans = [span(halo, count, stride) for halo, count, stride in by_axis]
        padded, flipped = _placed(delta, space, spans), _swap_ends(_flipped(kernel))
        return correlate(padded, flipped, strides=(1,) * len(sizes), dilations=dilations)

    def of_kernel() -> Value:
        full = correlate(_swap_ends(x), delta, strides=dilations, dilations=strides)
        return select(full, region=_in_space(full, list(map(whole, sizes))))

    return [of_input, of_kernel]
