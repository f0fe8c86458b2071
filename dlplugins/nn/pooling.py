"""Pooling. Inputs are (batch, channels, ...), and the batch may be left out."""

import math

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.op import filled
from dlplugins.graph.op_types import Composite
from dlplugins.graph.spec import Spec, Value
from dlplugins.nn.convolution import channels_first, channels_last, per_axis
from dlplugins.ops.convolution import Slide
from dlplugins.ops.elementwise import floating
from dlplugins.ops.pooling import window_maxima, window_sums
from dlplugins.plugins.differentiable import Data, Ints, Output

# For each axis of space: the window's size, its stride, the padding and the dilation.
Geometry = tuple[tuple[int, int, int, int], ...]
# The same, as the user gave them.
_Window = tuple[Ints, Ints | None, Ints, Ints]


def _margins(
    length: int, size: int, stride: int, padding: int, dilation: int, ceil_mode: bool
) -> tuple[int, int]:
    """With `ceil_mode`, a last window may overhang, so long as it starts before the end's padding."""
    overhang = -(length + 2 * padding - (size - 1) * dilation - 1) % stride if ceil_mode else 0
    last_start = length + 2 * padding + overhang - (size - 1) * dilation - 1
    return padding, padding + (overhang if last_start < length + padding else 0)


@Composite
def _pool(x: Value, geometry: Geometry, ceil_mode: bool, kind: str) -> Value:
    space, sizes = x.shape[2:], tuple(size for size, *_ in geometry)
    slides = tuple(
        Slide(each[1], each[3], *_margins(n, *each, ceil_mode))
        for n, each in zip(space, geometry, strict=True)
    )
    if kind == "max":
        return channels_first(window_maxima(channels_last(x), sizes=sizes, slides=slides))
    sums = window_sums(channels_last(x), sizes=sizes, slides=slides)
    if kind == "mean with padding":
        space = tuple(n + 2 * each.before for n, each in zip(space, slides, strict=True))
        slides = tuple(x._replace(before=0, after=x.after - x.before) for x in slides)
    scale: Value | float = 1 / x.dtype.type(math.prod(sizes))
    if any(each.before or each.after for each in slides):
        counted = filled(Spec((1, *space, 1), x.dtype), 1)
        scale = 1 / window_sums(counted, sizes=sizes, slides=slides)
    return channels_first(sums * scale)


def _pooled(kind: str, rank: int, input: Data, window: _Window, ceil_mode: bool) -> Value:
    size, stride, padding, dilation = window
    x = floating(input)
    if x.ndim not in (rank + 1, rank + 2):
        raise ShapeError(
            f"Pooling in {rank}d needs (batch, channels) and {rank} more axes, not {x.shape}."
        )
    sizes, paddings = per_axis("kernel_size", size, rank, 1), per_axis("padding", padding, rank, 0)
    if any(2 * each > n for each, n in zip(paddings, sizes, strict=True)):
        raise ArgumentError(
            f"`padding` must be at most half of the kernel {sizes}, not {paddings}."
        )
    strides = sizes if stride is None else per_axis("stride", stride, rank, 1)
    dilations = per_axis("dilation", dilation, rank, 1)
    geometry = tuple(zip(sizes, strides, paddings, dilations, strict=True))
    batch = x if x.ndim == rank + 2 else x[None]
    out = _pool(batch, geometry=geometry, ceil_mode=bool(ceil_mode), kind=kind)
    return out if x.ndim == rank + 2 else out[0]


def max_pool1d(
    input: Data,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Output:
    return _pooled("max", 1, input, (kernel_size, stride, padding, dilation), ceil_mode)


def max_pool2d(
    input: Data,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Output:
    """Of values that tie in a window, the first takes its delta."""
    return _pooled("max", 2, input, (kernel_size, stride, padding, dilation), ceil_mode)


def max_pool3d(
    input: Data,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Output:
    return _pooled("max", 3, input, (kernel_size, stride, padding, dilation), ceil_mode)


def avg_pool1d(
    input: Data,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Output:
    kind = "mean with padding" if count_include_pad else "mean"
    return _pooled(kind, 1, input, (kernel_size, stride, padding, 1), ceil_mode)


def avg_pool2d(
    input: Data,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Output:
    kind = "mean with padding" if count_include_pad else "mean"
    return _pooled(kind, 2, input, (kernel_size, stride, padding, 1), ceil_mode)


def avg_pool3d(
    input: Data,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Output:
    kind = "mean with padding" if count_include_pad else "mean"
    return _pooled(kind, 3, input, (kernel_size, stride, padding, 1), ceil_mode)


def with_space(name: str, input: Data) -> Value:
    x = floating(input)
    if x.ndim < 3:
        raise ShapeError(
            f"{name} needs (batch, channels) and at least one more axis, not {x.shape}."
        )
    return x


def global_avg_pool(input: Data) -> Output:
    """From (batch, channels, ...) to (batch, channels)."""
    x = with_space("global_avg_pool", input)
    return x.mean(tuple(range(2, x.ndim)))
