"""Convolutions, in PyTorch's layouts: channels come before space."""

from typing import Any

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.kinds import Composite, promoted
from dlplugins.graph.spec import Shape, Value, spec_of
from dlplugins.ops.convolution import Steps, correlate
from dlplugins.ops.elementwise import cast, floating
from dlplugins.ops.shapes import embed, integers

Padding = tuple[tuple[int, int], ...]


def per_axis(name: str, given: Any, rank: int, least: int) -> Steps:
    values = integers(given, f"`{name}`")
    if len(values) not in (1, rank) or min(values) < least:
        raise ArgumentError(
            f"`{name}` must be one or {rank} integers of at least {least}, not {given!r}."
        )
    return values * (rank // len(values))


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
        groups=per_axis("groups", groups, 1, 1)[0],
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
