"""Padding, in PyTorch's spelling."""

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.op import as_value
from dlplugins.graph.spans import span
from dlplugins.graph.spec import Value
from dlplugins.ops.shapes import along, integers, select, shape_of
from dlplugins.plugins.differentiable import Data, Ints, Output

COPYING_MODES = ("reflect", "replicate", "circular")


def _part(x: Value, axis: int, start: int, length: int, step: int = 1) -> Value:
    return select(x, region=along(x.shape, axis, span(start, length, step)))


def _cropped(x: Value, axis: int, before: int, after: int) -> Value:
    """By whichever of the two widths are negative."""
    if before >= 0 and after >= 0:
        return x
    start, length = max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0)
    if length < 0:
        raise ShapeError(f"pad cannot crop axis {axis} of {x.shape} by ({before}, {after}).")
    return _part(x, axis, start, length)


def _margin(x: Value, axis: int, width: int, is_end: bool, mode: str) -> Value:
    length = x.shape[axis]
    if length < {"reflect": width + 1, "replicate": 1, "circular": width}[mode]:
        raise ShapeError(
            f'Axis {axis} of {x.shape} is too short for a "{mode}" padding of {width}.'
        )
    if mode == "reflect":
        return _part(x, axis, length - 2 if is_end else width, width, -1)
    if mode == "circular":
        return _part(x, axis, 0 if is_end else length - width, width)
    edge = _part(x, axis, length - 1 if is_end else 0, 1)
    return np.broadcast_to(edge, (*x.shape[:axis], width, *x.shape[axis + 1 :]))


def _extended(x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    """By whichever of the two widths are positive."""
    start = [_margin(x, axis, before, False, mode)] if before > 0 else []
    end = [_margin(x, axis, after, True, mode)] if after > 0 else []
    return np.concatenate([*start, x, *end], axis) if start or end else x


def pad(input: Data, pad: Ints, mode: str = "constant", value: float | None = None) -> Output:
    """`pad` is (before, after) for the last axis, then for the one before it, and so on.

    A negative width crops. `mode` is "constant", "reflect", "replicate" or "circular".
    """
    x, widths = as_value(input), integers(pad, "`pad`")
    if mode not in ("constant", *COPYING_MODES):
        raise ArgumentError(
            f'`mode` must be "constant", "reflect", "replicate" or "circular", not {mode!r}.'
        )
    if mode != "constant" and value:
        raise ArgumentError(f"`value` has no meaning for `pad` in the mode {mode!r}.")
    if len(widths) % 2 or len(widths) > 2 * len(shape_of(x)):
        raise ShapeError(
            f"`pad` must be two widths for each of the last axes of {shape_of(x)}, not {widths}."
        )
    pairs = {x.ndim - 1 - at // 2: widths[at : at + 2] for at in range(0, len(widths), 2)}
    for axis, (before, after) in pairs.items():
        if mode == "constant":
            x = _cropped(x, axis, before, after)
        elif mode == "circular":  # It wraps around what is left, while the others see the whole.
            x = _extended(_cropped(x, axis, before, after), axis, before, after, mode)
        else:
            x = _cropped(_extended(x, axis, before, after, mode), axis, before, after)
    if mode != "constant" or not pairs:
        return x
    margins = [tuple(max(n, 0) for n in pairs.get(axis, (0, 0))) for axis in range(x.ndim)]
    return np.pad(x, margins, constant_values=0 if value is None else value)
