"""Reads images between their pixels, at places that may themselves be learnt."""

import math

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.op_types import Composite
from dlplugins.graph.spec import INT64, Value
from dlplugins.nn.piecewise import clamped
from dlplugins.nn.resizing import cubic_shares
from dlplugins.ops.elementwise import cast, floating
from dlplugins.ops.indexing import gather
from dlplugins.ops.ordering import contiguous
from dlplugins.ops.shapes import positions
from dlplugins.plugins.differentiable import Data, Output

_MODES, _PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def _brought_in(places: Value, length: int, padding: str, aligned: bool) -> Value:
    """Where the padding takes its value from."""
    if padding == "zeros":
        return places
    if padding == "reflection" and length > 1:
        edge, period = (0.0, 2 * length - 2) if aligned else (0.5, 2 * length)
        turned = np.abs(places + edge)
        turned = turned - np.floor(turned / period) * period
        places = np.where(2 * turned < period, turned, period - turned) - edge
    return clamped(places, 0, length - 1)


def _taps(
    grid: Value, length: int, mode: str, padding: str, aligned: bool
) -> tuple[list[Value], list[Value]]:
    """For one axis: the pixels that each place draws on, and their shares."""
    places = (grid + 1) / 2 * (length - 1) if aligned else ((grid + 1) * length - 1) / 2
    if mode == "bicubic":
        below = np.floor(places)
        pixels = [_brought_in(below + step, length, padding, aligned) for step in (-1, 0, 1, 2)]
        return pixels, cubic_shares(places - below)
    places = _brought_in(places, length, padding, aligned)
    if mode == "nearest":
        return [np.rint(places)], [np.ones_like(places)]
    below = np.floor(places)
    return [below, below + 1], [below + 1 - places, places - below]


@Composite
def _grid_sample(x: Value, grid: Value, mode: str, padding: str, aligned: bool) -> Value:
    (batch, channels, *space), points = x.shape, math.prod(grid.shape[1:-1])
    coordinates = grid.reshape(batch, points, len(space))
    corners: list[tuple[Value | int, Value | bool, Value | int]] = [(0, True, 1)]
    for axis, length in enumerate(space):
        pixels, shares = _taps(
            coordinates[..., len(space) - 1 - axis], length, mode, padding, aligned
        )
        inside = [(each >= 0) & (each <= length - 1) for each in pixels]
        # `gather` checks nothing, so a pixel outside, or NaN, must still point at the image.
        safe = [cast(np.where(ok, each, 0), INT64) for ok, each in zip(inside, pixels, strict=True)]
        corners = [
            (index * length + pixel, is_in & ok, share * own)
            for index, is_in, share in corners
            for pixel, ok, own in zip(safe, inside, shares, strict=True)
        ]
    indices, are_in, weights = (np.stack(each, 1) for each in zip(*corners, strict=True))
    table = x.reshape(batch, channels, math.prod(space)).transpose(0, 2, 1)
    values = gather(contiguous(table), positions(x, shape=(batch, 1, 1)), indices)
    out = (np.where(are_in[..., None], values, 0) * cast(weights, x.dtype)[..., None]).sum(1)
    return out.transpose(0, 2, 1).reshape(batch, channels, *grid.shape[1:-1])  # type: ignore[no-any-return]


def grid_sample(
    input: Data,
    grid: Data,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Output:
    """Reads (batch, channels, height, width) at a grid of (batch, rows, columns, 2).

    The grid holds (x, y), from -1 to 1 across the image. A volume takes a grid of (x, y, z).
    """
    x, grid = floating(input), floating(grid)
    for name, given, known in (("mode", mode, _MODES), ("padding_mode", padding_mode, _PADDINGS)):
        if given not in known:
            raise ArgumentError(f"The `{name}` of grid_sample is one of {known}, not {given!r}.")
    fits = x.ndim in (4, 5) and grid.ndim == x.ndim and 0 not in x.shape[2:]
    if not fits or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.ndim - 2):
        raise ShapeError(
            "grid_sample needs images of (batch, channels, height, width) and a grid of (batch, rows, "
            f"columns, 2), or volumes and a grid that ends in 3, not {x.shape} and {grid.shape}."
        )
    if mode == "bicubic" and x.ndim == 5:
        raise ArgumentError(f'The mode "bicubic" is for images, not volumes such as {x.shape}.')
    return _grid_sample(x, grid, mode=mode, padding=padding_mode, aligned=bool(align_corners))
