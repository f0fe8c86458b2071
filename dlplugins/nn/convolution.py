"""Convolutions, in PyTorch's layouts: channels come before space."""

from typing import Any

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.op_types import Composite, promoted
from dlplugins.graph.spec import Shape, Value, spec_of
from dlplugins.ops.convolution import Steps, correlate
from dlplugins.ops.elementwise import cast, floating
from dlplugins.ops.shapes import embed, integers

Padding = tuple[tuple[int, int], ...]


def per_axis(name: str, given: Any, rank: int, least: int) -> Steps:
    values = integers(given, f"`{name}`")
    if len(values) not in (1, rank) or min(values) < least:
        wanted = "an integer" if rank == 1 else f"one or {rank} integers"
        raise ArgumentError(f"`{name}` must be {wanted} of at least {least}, not {given!r}.")
    return values * (rank // len(values))


def positive(name: str, given: Any) -> int:
    return per_axis(name, given, 1, 1)[0]


def _padding(given: Any, sizes: Shape, strides: Steps, dilations: Steps) -> Padding:
    if not isinstance(given, str):
        return tuple((each, each) for each in per_axis("padding", given, len(sizes), least=0))
    if given == "valid":
        return ((0, 0),) * len(sizes)
    if given != "same" or max(strides) > 1:
        raise ArgumentError(
            f'`padding` may be "valid", or "same" with a stride of 1, not {given!r}.'
        )
    halos = [(size - 1) * dilation for size, dilation in zip(sizes, dilations, strict=True)]
    return tuple((halo // 2, halo - halo // 2) for halo in halos)


@Composite
def _convolution(
    x: Value, weight: Value, strides: Steps, padding: Padding, dilations: Steps, groups: int
) -> Value:
    batch, channels, *space = x.shape
    outputs, inputs, *sizes = weight.shape
    if channels != inputs * groups or outputs % groups:
        raise ShapeError(
            f"A convolution cannot apply a weight of shape {weight.shape}, in {groups} group(s), "
            f"to an input of shape {x.shape}, which has {channels} channels."
        )
    x = np.moveaxis(x, 1, -1).reshape(batch, *space, groups, inputs)
    if any(map(any, padding)):
        spans = [range(before, before + n) for n, (before, _) in zip(space, padding, strict=True)]
        padded = [span.stop + after for span, (_, after) in zip(spans, padding, strict=True)]
        region = (range(batch), *spans, range(groups), range(inputs))
        x = embed(x, shape=(batch, *padded, groups, inputs), region=region)
    kernel = np.moveaxis(
        weight.reshape(groups, outputs // groups, inputs, *sizes), (0, 1), (-2, -1)
    )
    out = correlate(x, kernel, strides=strides, dilations=dilations)
    return np.moveaxis(out.reshape(*out.shape[:-2], outputs), -1, 1)


def convolve(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Value:
    x, weight = floating(input), floating(weight)
    if weight.ndim != rank + 2 or x.ndim not in (rank + 1, rank + 2):
        raise ShapeError(
            f"conv{rank}d needs an input of (batch, channels, ...) and a weight of (outputs, inputs, "
            f"...), each with {rank} more axes, not {x.shape} and {weight.shape}."
        )
    if x.ndim == rank + 1:
        return convolve(rank, x[None], weight, bias, stride, padding, dilation, groups)[0]
    strides, dilations = (
        per_axis("stride", stride, rank, 1),
        per_axis("dilation", dilation, rank, 1),
    )
    dtype = promoted(spec_of(x), spec_of(weight))
    out = _convolution(
        cast(x, dtype),
        cast(weight, dtype),
        strides=strides,
        padding=_padding(padding, weight.shape[2:], strides, dilations),
        dilations=dilations,
        groups=positive("groups", groups),
    )
    if bias is None:
        return out
    bias = floating(bias)
    if bias.shape != weight.shape[:1]:
        raise ShapeError(
            f"A convolution's bias must have the shape {weight.shape[:1]}, not {bias.shape}."
        )
    return out + bias.reshape(-1, *[1] * rank)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    """`input` is (batch, channels, height, width); `weight` is (outputs, channels / groups, h, w)."""
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    """`input` is (batch, channels, length); `weight` is (outputs, channels / groups, size)."""
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    """The transpose of `conv2d`. `weight` is (channels, outputs / groups, h, w)."""
    x, weight = floating(input), floating(weight)
    if x.ndim == 3:
        return conv_transpose2d(
            x[None], weight, bias, stride, padding, output_padding, groups, dilation
        )[0]
    groups = positive("groups", groups)
    if x.ndim != 4 or weight.ndim != 4 or x.shape[1] != len(weight) or len(weight) % groups:
        raise ShapeError(
            f"conv_transpose2d cannot apply a weight of shape {weight.shape}, in {groups} group(s), "
            f"to an input of shape {x.shape}."
        )
    strides, dilations = per_axis("stride", stride, 2, 1), per_axis("dilation", dilation, 2, 1)
    trims, extras = (
        per_axis("padding", padding, 2, 0),
        per_axis("output_padding", output_padding, 2, 0),
    )
    (inputs, outputs), sizes = weight.shape[:2], weight.shape[2:]
    spans, shape, kept = [], [], []
    for n, size, step, gap, trim, extra in zip(
        x.shape[2:], sizes, strides, dilations, trims, extras, strict=True
    ):
        halo = (size - 1) * gap
        spans.append(range(halo, halo + n * step, step))
        shape.append((n - 1) * step + 1 + 2 * halo + extra)
        kept.append(slice(trim, shape[-1] - trim))
        if shape[-1] - 2 * trim <= halo:
            raise ShapeError(f"A `padding` of {trims} leaves nothing of conv_transpose2d's output.")
    last = np.moveaxis(x, 1, -1)
    spread = embed(
        last, shape=(len(x), *shape, inputs), region=(range(len(x)), *spans, range(inputs))
    )
    flipped = (
        weight[..., ::-1, ::-1].reshape(groups, inputs // groups, outputs, *sizes).swapaxes(1, 2)
    )
    flipped = flipped.reshape(groups * outputs, inputs // groups, *sizes)
    return conv2d(np.moveaxis(spread[:, *kept], -1, 1), flipped, bias, 1, 0, dilations, groups)
