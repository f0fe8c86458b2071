"""Moves the patches of an image between its space and its channels."""

import math

from dlplugins.core.errors import ShapeError
from dlplugins.graph.op import as_value
from dlplugins.graph.op_types import Composite
from dlplugins.graph.spec import Shape, Value
from dlplugins.nn.convolution import per_axis, positive
from dlplugins.ops.convolution import Slide, Slides, patches
from dlplugins.ops.shapes import shape_of
from dlplugins.plugins.differentiable import Data, Ints, Output


def _images(name: str, input: Data) -> Value:
    x = as_value(input)
    if len(shape_of(x)) < 3:
        raise ShapeError(f"{name} needs (..., channels, height, width), not {shape_of(x)}.")
    return x


def _reordered(x: Value, *order: int) -> Value:
    """The last axes, in that order."""
    kept = x.ndim - len(order)
    return x.transpose(*range(kept), *(kept + each for each in order))


def pixel_shuffle(input: Data, upscale_factor: int) -> Output:
    """From (..., channels * r * r, height, width) to (..., channels, height * r, width * r)."""
    x, r = _images("pixel_shuffle", input), positive("upscale_factor", upscale_factor)
    *batch, depth, height, width = x.shape
    if depth % (r * r):
        raise ShapeError(
            f"pixel_shuffle by {r} needs a multiple of {r * r} channels, not {x.shape}."
        )
    split = x.reshape(*batch, depth // (r * r), r, r, height, width)
    return _reordered(split, 2, 0, 3, 1).reshape(*batch, depth // (r * r), height * r, width * r)


def pixel_unshuffle(input: Data, downscale_factor: int) -> Output:
    """The inverse of `pixel_shuffle`."""
    x, r = _images("pixel_unshuffle", input), positive("downscale_factor", downscale_factor)
    *batch, depth, height, width = x.shape
    if height % r or width % r:
        raise ShapeError(f"pixel_unshuffle cannot divide the height and width of {x.shape} by {r}.")
    split = x.reshape(*batch, depth, height // r, r, width // r, r)
    return _reordered(split, 1, 3, 0, 2).reshape(*batch, depth * r * r, height // r, width // r)


@Composite
def _unfold(x: Value, sizes: Shape, slides: Slides) -> Value:
    *batch, channels, height, width = x.shape
    found = patches(x.reshape(math.prod(batch) * channels, height, width), sizes, slides)
    places = found.shape[1] * found.shape[2]
    return _reordered(found, 2, 3, 0, 1).reshape(*batch, channels * math.prod(sizes), places)


def unfold(
    input: Data, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Output:
    """From (batch, channels, height, width) to (batch, channels * h * w, windows)."""
    x, sizes = _images("unfold", input), per_axis("kernel_size", kernel_size, 2, 1)
    if x.ndim > 4:
        raise ShapeError(f"unfold needs (batch, channels, height, width), not {x.shape}.")
    steps = per_axis("stride", stride, 2, 1), per_axis("dilation", dilation, 2, 1)
    margins = per_axis("padding", padding, 2, 0)
    return _unfold(x, sizes=sizes, slides=tuple(map(Slide, *steps, margins, margins)))
