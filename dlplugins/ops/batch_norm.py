"""Batch norm of (batch, channels, ...), in as few passes over the values as it can be.

Sums are made for each row of the batch first, so that they can join the work that makes that row.
"""

import math

import numpy as np

from dlplugins.graph.op_types import Composite, LazyDeltas
from dlplugins.graph.spec import FLOAT32, FLOAT64, Value
from dlplugins.ops.elementwise import cast, chain
from dlplugins.ops.reductions import total


def rows_of(x: Value) -> int:
    """How many values each channel has."""
    return x.shape[0] * math.prod(x.shape[2:])


def per_channel(values: Value, x: Value) -> Value:
    """Shaped to broadcast against `x`."""
    return values.reshape(1, -1, *[1] * (x.ndim - 2))


def _channel_sums(x: Value) -> Value:
    x = cast(x, FLOAT64)
    rows = total(x, axes=tuple(range(2, x.ndim)), keepdims=True) if x.ndim > 2 else x
    return total(rows, axes=(0,), keepdims=True)


def batch_moments(x: Value) -> tuple[Value, Value]:
    """The mean and the variance of each channel."""
    share = 1 / max(rows_of(x), 1)
    mean = _channel_sums(x) * share
    if x.dtype == FLOAT32:  # In float64 its squares are exact, so the two sums can share a pass.
        wide = cast(x, FLOAT64)
        variance = _channel_sums(wide * wide) * share - mean * mean
        variance = np.where(variance < 0, 0, variance)
    else:
        variance = _channel_sums((x - mean) * (x - mean)) * share
    return cast(mean, x.dtype), cast(variance, x.dtype)


def normalised(x: Value, mean: Value, scale: Value, gain: Value, bias: Value) -> Value:
    return (x - mean) * (scale * per_channel(gain, x)) + per_channel(bias, x)


def _mean_and_scale(x: Value, eps: float) -> tuple[Value, Value]:
    mean, variance = batch_moments(x)
    return mean, 1 / np.sqrt(variance + eps)


@Composite
def by_batch(x: Value, gain: Value, bias: Value, eps: float) -> Value:
    return normalised(x, *_mean_and_scale(x, eps), gain, bias)


@by_batch.derivative
def _(delta: Value, out: Value, x: Value, gain: Value, bias: Value, eps: float) -> LazyDeltas:
    (mean, scale), share = _mean_and_scale(x, eps), 1 / max(rows_of(x), 1)
    centred = x - mean
    of_bias = cast(_channel_sums(delta), delta.dtype)
    of_gain = cast(_channel_sums(chain(delta, centred)), delta.dtype) * scale

    def of_input() -> Value:
        tilt, stretch = of_gain * scale * share, scale * per_channel(gain, x)
        return (delta - of_bias * share - centred * tilt) * stretch

    return [of_input, of_gain.ravel(), of_bias.ravel()]
