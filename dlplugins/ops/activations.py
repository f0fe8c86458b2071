"""Activations whose textbook formulas overflow, written in forms that do not."""

import numpy as np

from dlplugins.graph.op import filled
from dlplugins.graph.op_types import Composite, LazyDeltas
from dlplugins.graph.spec import Spec, Value
from dlplugins.ops.elementwise import chain, log, log1p, stop_gradient
from dlplugins.ops.reductions import Axes, greatest, kept, reduced_shape, total
from dlplugins.ops.shapes import reshape


@Composite
def relu(x: Value) -> Value:
    return np.maximum(x, 0)


@relu.derivative
def _(delta: Value, out: Value, x: Value) -> LazyDeltas:
    return [np.where(out > 0, delta, 0)]


@Composite
def sigmoid(x: Value) -> Value:
    small: Value = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


@sigmoid.derivative
def _(delta: Value, out: Value, x: Value) -> LazyDeltas:
    return [chain(delta, out * (1 - out))]


def shift_of(x: Value, axes: Axes) -> Value:
    """What to subtract so that no exponential overflows. A row that is all -inf needs nothing."""
    if not x.size:
        return filled(Spec((), x.dtype), 0)
    peak = greatest(stop_gradient(x), axes=axes, keepdims=True)
    return np.where(np.isfinite(peak), peak, 0)


def _sum(x: Value, axes: Axes) -> Value:
    return total(x, axes=axes, keepdims=True)


@Composite
def softmax(x: Value, axes: Axes) -> Value:
    weights = np.exp(x - shift_of(x, axes))
    # The sum is at least 1, unless the whole row is masked: that row is then zeros.
    return weights * (1 / np.maximum(_sum(weights, axes), 1))


@softmax.derivative
def _(delta: Value, out: Value, x: Value, axes: Axes) -> LazyDeltas:
    return [chain(out, delta - _sum(chain(out, delta), axes))]


@Composite
def log_softmax(x: Value, axes: Axes) -> Value:
    shifted = x - shift_of(x, axes)
    return shifted - np.log(np.maximum(_sum(np.exp(shifted), axes), 1))


@log_softmax.derivative
def _(delta: Value, out: Value, x: Value, axes: Axes) -> LazyDeltas:
    return [delta - softmax(x, axes=axes) * _sum(delta, axes)]


@Composite
def logsumexp(x: Value, axes: Axes, keepdims: bool) -> Value:
    shift = shift_of(x, axes)
    out = log(_sum(np.exp(x - shift), axes)) + shift
    return reshape(out, shape=reduced_shape(x.shape, axes, keepdims))


@logsumexp.derivative
def _(delta: Value, out: Value, x: Value, axes: Axes, keepdims: bool) -> LazyDeltas:
    return [chain(kept(delta, x.shape, axes), softmax(x, axes=axes))]


@Composite
def softplus(x: Value) -> Value:
    return np.maximum(x, 0) + log1p(np.exp(-np.abs(x)))


@softplus.derivative
def _(delta: Value, out: Value, x: Value) -> LazyDeltas:
    return [chain(delta, sigmoid(x))]
