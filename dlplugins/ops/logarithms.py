"""Logarithms of probabilities, in forms that hold at 0, 1/2 and 1."""

import numpy as np

from dlplugins.graph.op_types import LazyDeltas
from dlplugins.graph.spec import Value
from dlplugins.ops.approximating import piecewise, set_slope
from dlplugins.ops.elementwise import chain


@piecewise
def logit(p: Value) -> Value:
    return np.where(p < 0.25, np.log(p / (1 - p)), np.log1p((2 * p - 1) / (1 - p)))


set_slope(logit, lambda p, out: 1 / (p * (1 - p)))


@piecewise
def xlogy(x: Value, y: Value, plus_one: bool) -> Value:
    return np.where((x == 0) & (y == y), 0, x * (np.log1p(y) if plus_one else np.log(y)))


@xlogy.derivative
def _(delta: Value, out: Value, x: Value, y: Value, plus_one: bool) -> LazyDeltas:
    """Where `x` is 0 the result does not depend on `y`, even at the logarithm's pole."""
    return [
        lambda: chain(delta, np.log1p(y) if plus_one else np.log(y)),
        lambda: chain(delta, chain(x, 1 / (1 + y if plus_one else y))),
    ]
