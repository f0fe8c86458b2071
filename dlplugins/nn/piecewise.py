"""Activations that are linear in pieces. At a kink the slope is PyTorch's, and NaN stays NaN."""

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.node import Node
from dlplugins.graph.spec import Operand, Value
from dlplugins.ops.elementwise import floating
from dlplugins.plugins.differentiable import Data, Output


def clamped(x: Value, low: Operand, high: Operand) -> Value:
    """Unlike `np.clip`, it has no slope at the bounds."""
    return np.where(x <= low, low, np.where(x >= high, high, x))


def hardtanh(input: Data, min_val: float = -1.0, max_val: float = 1.0) -> Output:
    """`x`, held between `min_val` and `max_val`."""
    if not isinstance(is_empty := min_val > max_val, Node) and is_empty:
        raise ArgumentError(
            f"hardtanh's `min_val` of {min_val} is above its `max_val` of {max_val}."
        )
    return clamped(floating(input), min_val, max_val)


def relu6(input: Data) -> Output:
    """`x`, held between 0 and 6."""
    return clamped(floating(input), 0, 6)


def hardsigmoid(input: Data) -> Output:
    """`relu6(x + 3) / 6`."""
    return (clamped(floating(input), -3, 3) + 3) / 6


def hardswish(input: Data) -> Output:
    """`x * hardsigmoid(x)`."""
    x = floating(input)
    return np.where(x <= -3, 0, np.where(x >= 3, x, x * (x + 3) * (1 / 6)))


def threshold(input: Data, threshold: float, value: float) -> Output:
    """`x` above `threshold`, and `value` elsewhere."""
    x = floating(input)
    return np.where(x <= threshold, value, x)


def hardshrink(input: Data, lambd: float = 0.5) -> Output:
    """0 within `lambd` of 0, and `x` elsewhere."""
    x = floating(input)
    return np.where(np.abs(x) <= lambd, 0, x)


def softshrink(input: Data, lambd: float = 0.5) -> Output:
    """`x` moved towards 0 by `lambd`, and no further."""
    if not isinstance(lambd, Node) and not lambd >= 0:
        raise ArgumentError(f"The `lambd` of softshrink cannot be negative, as {lambd} is.")
    x = floating(input)
    return np.where(np.abs(x) <= lambd, 0, np.where(x > 0, x - lambd, x + lambd))


def prelu(input: Data, weight: Data) -> Output:
    """`x` above 0, and `weight * x` below: with one slope, or one for each channel on axis 1."""
    x, slopes = floating(input), floating(weight)
    if slopes.shape not in ((), (1,), x.shape[1:2]):
        raise ShapeError(
            f"prelu needs one slope, or one for each channel on axis 1 of {x.shape}, not a weight "
            f"of shape {slopes.shape}."
        )
    slopes = slopes.reshape(() if slopes.size == 1 else (-1, *[1] * (x.ndim - 2)))
    return np.where(x > 0, x, x * slopes)
