"""Convolutions, in PyTorch's layouts: channels come before space."""

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.op_types import Composite, promoted
from dlplugins.graph.spans import span, whole
from dlplugins.graph.spec import Shape, Value, spec_of
from dlplugins.ops.convolution import Steps, correlate
from dlplugins.ops.elementwise import cast, floating
from dlplugins.ops.shapes import embed, integers
from dlplugins.plugins.differentiable import Data, Ints, Output

Padding = tuple[tuple[int, int], ...]
# The stride, the padding, the dilation and the groups.
Settings = tuple[Ints, Ints | str, Ints, int]


def per_axis(name: str, given: object, rank: int, least: int) -> Steps:
    values = integers(given, f"`{name}`")
    if len(values) not in (1, rank) or min(values) < least:
        wanted = "an integer" if rank == 1 else f"one or {rank} integers"
        raise ArgumentError(f"`{name}` must be {wanted} of at least {least}, not {given!r}.")
    return values * (rank // len(values))


def positive(name: str, given: object) -> int:
    return per_axis(name, given, 1, 1)[0]


def channels_last(x: Value) -> Value:
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: Value) -> Value:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


def _padding(given: object, sizes: Shape, strides: Steps, dilations: Steps) -> Padding:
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
    x = channels_last(x).reshape(batch, *space, groups, inputs)
    if any(map(any, padding)):
        spans = [span(before, n) for n, (before, _) in zip(space, padding, strict=True)]
        padded = [each.stop + after for each, (_, after) in zip(spans, padding, strict=True)]
        region = (whole(batch), *spans, whole(groups), whole(inputs))
        x = embed(x, shape=(batch, *padded, groups, inputs), region=region)
    grouped = weight.reshape(groups, outputs // groups, inputs, *sizes)
    kernel = grouped.transpose(*range(2, grouped.ndim), 0, 1)
    out = correlate(x, kernel, strides=strides, dilations=dilations)
    return channels_first(out.reshape(*out.shape[:-2], outputs))


def convolve(rank: int, input: Data, weight: Data, bias: Data | None, settings: Settings) -> Value:
    x, weight = floating(input), floating(weight)
    if weight.ndim != rank + 2 or x.ndim not in (rank + 1, rank + 2):
        raise ShapeError(
            f"conv{rank}d needs an input of (batch, channels, ...) and a weight of (outputs, inputs, "
            f"...), each with {rank} more axes, not {x.shape} and {weight.shape}."
        )
    if x.ndim == rank + 1:
        return convolve(rank, x[None], weight, bias, settings)[0]
    stride, padding, dilation, groups = settings
    strides = per_axis("stride", stride, rank, 1)
    dilations = per_axis("dilation", dilation, rank, 1)
    dtype = promoted(spec_of(x), spec_of(weight))
    operands = cast(x, dtype), cast(weight, dtype)
    pads = _padding(padding, weight.shape[2:], strides, dilations)
    groups = positive("groups", groups)
    out = _convolution(*operands, strides=strides, padding=pads, dilations=dilations, groups=groups)
    if bias is None:
        return out
    bias = floating(bias)
    if bias.shape != weight.shape[:1]:
        raise ShapeError(
            f"A convolution's bias must have the shape {weight.shape[:1]}, not {bias.shape}."
        )
    return out + bias.reshape(-1, *[1] * rank)


def conv2d(
    input: Data,
    weight: Data,
    bias: Data | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Output:
    """`input` is (batch, channels, height, width); `weight` is (outputs, channels / groups, h, w)."""
    return convolve(2, input, weight, bias, (stride, padding, dilation, groups))


def conv1d(
    input: Data,
    weight: Data,
    bias: Data | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Output:
    """`input` is (batch, channels, length); `weight` is (outputs, channels / groups, size)."""
    return convolve(1, input, weight, bias, (stride, padding, dilation, groups))


def conv_transpose2d(
    input: Data,
    weight: Data,
    bias: Data | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Output:
    """The transpose of `conv2d`. `weight` is (channels, outputs / groups, h, w)."""
    x, weight = floating(input), floating(weight)
    if x.ndim == 3:
        settings = stride, padding, output_padding, groups, dilation
        return conv_transpose2d(x[None], weight, bias, *settings)[0]
    groups = positive("groups", groups)
    if x.ndim != 4 or weight.ndim != 4 or x.shape[1] != len(weight) or len(weight) % groups:
        raise ShapeError(
            f"conv_transpose2d cannot apply a weight of shape {weight.shape}, in {groups} group(s), "
            f"to an input of shape {x.shape}."
        )
    strides, dilations = per_axis("stride", stride, 2, 1), per_axis("dilation", dilation, 2, 1)
    trims = per_axis("padding", padding, 2, 0)
    extras = per_axis("output_padding", output_padding, 2, 0)
    (inputs, outputs), sizes = weight.shape[:2], weight.shape[2:]
    spans, shape, kept = [], [], []
    axes = zip(x.shape[2:], sizes, strides, dilations, trims, extras, strict=True)
    for n, size, step, gap, trim, extra in axes:
        halo = (size - 1) * gap
        spans.append(range(halo, halo + n * step, step))
        shape.append((n - 1) * step + 1 + 2 * halo + extra)
        kept.append(slice(trim, shape[-1] - trim))
        if shape[-1] - 2 * trim <= halo:
            raise ShapeError(f"A `padding` of {trims} leaves nothing of conv_transpose2d's output.")
    region = (range(len(x)), *spans, range(inputs))
    spread = embed(channels_last(x), shape=(len(x), *shape, inputs), region=region)
    flipped = weight[..., ::-1, ::-1].reshape(groups, inputs // groups, outputs, *sizes)
    flipped = flipped.swapaxes(1, 2).reshape(groups * outputs, inputs // groups, *sizes)
    return conv2d(channels_first(spread[:, *kept]), flipped, bias, 1, 0, dilations, groups)
