"""Convolutions, in PyTorch's layouts: channels come before space."""

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.op_types import Composite, promoted
from dlplugins.graph.spec import Shape, Value, spec_of
from dlplugins.ops.convolution import Slide, Slides, Steps, correlate, correlate_transposed, patches
from dlplugins.ops.elementwise import cast, floating
from dlplugins.ops.rounding import rounds_factors
from dlplugins.ops.shapes import integers
from dlplugins.plugins.differentiable import Data, Ints, Output
from dlplugins.runtime.tapping import CONVOLUTIONS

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


def padding_of(given: object, sizes: Shape, strides: Steps, dilations: Steps) -> Padding:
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


def _image(x: Value, groups: int) -> Value:
    return channels_last(x).reshape(x.shape[0], *x.shape[2:], groups, x.shape[1] // groups)


def _from_image(x: Value) -> Value:
    return channels_first(x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def _kernel(weight: Value, groups: int) -> Value:
    grouped = weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])
    return grouped.transpose(*range(2, grouped.ndim), 0, 1)


@Composite
def _convolution(x: Value, weight: Value, slides: Slides, groups: int) -> Value:
    if x.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise ShapeError(
            f"A convolution cannot apply a weight of shape {weight.shape}, in {groups} group(s), "
            f"to an input of shape {x.shape}, which has {x.shape[1]} channels."
        )
    return _from_image(correlate(_image(x, groups), _kernel(weight, groups), slides=slides))


def _windows(x: Value, weight: Value, slides: Slides, groups: int) -> Value | None:
    return patches(channels_last(x), weight.shape[2:], slides) if groups == 1 else None


@Composite
def _transposed_convolution(
    x: Value, weight: Value, slides: Slides, extras: Steps, groups: int
) -> Value:
    space, exact = [], []
    for n, size, slide, extra in zip(x.shape[2:], weight.shape[2:], slides, extras, strict=True):
        reach = (n - 1) * slide.stride + (size - 1) * slide.dilation + 1
        space.append(reach - slide.before - slide.after + extra)
        exact.append(slide._replace(after=slide.after - extra))
        if space[-1] < 1:
            trims = tuple(each.before for each in slides)
            raise ShapeError(f"A `padding` of {trims} leaves nothing of a transposed convolution.")
    operands = _image(x, groups), _kernel(weight, groups)
    return _from_image(correlate_transposed(*operands, slides=tuple(exact), shape=tuple(space)))


rounds_factors(_convolution)
rounds_factors(_transposed_convolution)
CONVOLUTIONS.update({_convolution: _windows, _transposed_convolution: None})


def _applied(op: Composite, x: Value, weight: Value, bias: Data | None, **params: object) -> Value:
    dtype = promoted(spec_of(x), spec_of(weight))
    out = op(cast(x, dtype), cast(weight, dtype), **params)
    if bias is None:
        return out
    if (bias := floating(bias)).shape != out.shape[1:2]:
        raise ShapeError(
            f"A convolution's bias must have the shape {out.shape[1:2]}, not {bias.shape}."
        )
    return out + bias.reshape(-1, *[1] * (out.ndim - 2))


def _slides(strides: Steps, dilations: Steps, padding: Padding) -> Slides:
    return tuple(map(Slide, strides, dilations, *zip(*padding, strict=True)))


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
    slides = _slides(strides, dilations, padding_of(padding, weight.shape[2:], strides, dilations))
    return _applied(_convolution, x, weight, bias, slides=slides, groups=positive("groups", groups))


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


def conv3d(
    input: Data,
    weight: Data,
    bias: Data | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Output:
    """As `conv2d`, with an axis of depth before the height."""
    return convolve(3, input, weight, bias, (stride, padding, dilation, groups))


def convolve_transposed(
    rank: int, input: Data, weight: Data, bias: Data | None, settings: Settings, extra: Ints
) -> Value:
    x, weight = floating(input), floating(weight)
    if x.ndim == rank + 1:
        return convolve_transposed(rank, x[None], weight, bias, settings, extra)[0]
    stride, padding, dilation, groups = settings
    groups = positive("groups", groups)
    if {x.ndim, weight.ndim} != {rank + 2} or x.shape[1] != len(weight) or len(weight) % groups:
        raise ShapeError(
            f"conv_transpose{rank}d cannot apply a weight of shape {weight.shape}, in {groups} "
            f"group(s), to an input of shape {x.shape}."
        )
    strides = per_axis("stride", stride, rank, 1)
    dilations = per_axis("dilation", dilation, rank, 1)
    trims = tuple((each, each) for each in per_axis("padding", padding, rank, 0))
    slides, extras = _slides(strides, dilations, trims), per_axis("output_padding", extra, rank, 0)
    return _applied(
        _transposed_convolution, x, weight, bias, slides=slides, extras=extras, groups=groups
    )


def conv_transpose1d(
    input: Data,
    weight: Data,
    bias: Data | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Output:
    """The transpose of `conv1d`. `weight` is (channels, outputs / groups, size)."""
    settings = stride, padding, dilation, groups
    return convolve_transposed(1, input, weight, bias, settings, output_padding)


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
    settings = stride, padding, dilation, groups
    return convolve_transposed(2, input, weight, bias, settings, output_padding)
