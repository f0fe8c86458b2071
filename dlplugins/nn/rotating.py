"""Rotary positions (Su et al., 2021)."""

from collections.abc import Iterable

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.op import as_value
from dlplugins.graph.op_types import Composite
from dlplugins.graph.spec import Value, broadcast_shapes
from dlplugins.ops import shapes
from dlplugins.ops.elementwise import cast, floating
from dlplugins.plugins.differentiable import Data, Output


@Composite
def _rotary(x: Value, *given: Value, frequencies: tuple[float, ...]) -> Value:
    positions = given[0] if given else shapes.positions(x, shape=x.shape[-2:-1])
    if broadcast_shapes(positions.shape, x.shape[:-1]) != x.shape[:-1] or (
        1 < positions.ndim < x.ndim - 1
    ):
        raise ShapeError(
            f"Rotary positions are (length,), or have the rank of {x.shape[:-1]} and broadcast to "
            f"it, but these are {positions.shape}. For all heads, write `positions[:, None]`."
        )
    dtype = np.promote_types(x.dtype, np.float32)
    angles = cast(positions, dtype)[..., None, None] * np.array(frequencies, dtype)
    halves = x.reshape(*x.shape[:-1], 2, len(frequencies))
    sines = np.sin(angles) * np.array([[-1], [1]], dtype)
    return cast(halves * np.cos(angles) + halves[..., ::-1, :] * sines, x.dtype).reshape(x.shape)


def rotary(
    x: Data,
    positions: Data | None = None,
    base: float = 10000.0,
    *,
    frequencies: Iterable[float] | None = None,
) -> Output:
    """Turns each pair `x[..., i], x[..., width // 2 + i]` of (..., length, width) by an angle.

    That is its position, by default from 0, times `base ** (-2 * i / width)` or `frequencies[i]`.
    """
    x = floating(x)
    if x.ndim < 2 or x.shape[-1] % 2:
        raise ShapeError(f"rotary needs (..., length, width) with an even width, not {x.shape}.")
    pairs = x.shape[-1] // 2
    if frequencies is None:
        if not base > 0:
            raise ArgumentError(f"The `base` of rotary positions must be above 0, not {base}.")
        frequencies = (base ** (-pair / pairs) for pair in range(pairs))
    if len(frequencies := tuple(map(float, frequencies))) != pairs:
        raise ShapeError(f"{x.shape} needs {pairs} frequencies, not {len(frequencies)}.")
    given = () if positions is None else (as_value(positions),)
    return _rotary(x, *given, frequencies=frequencies)
