"""Activations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlplugins.core.errors import ArgumentError
from dlplugins.graph.op import as_value
from dlplugins.graph.op_types import Composite
from dlplugins.graph.spec import Value
from dlplugins.nn.convolution import positive
from dlplugins.ops import activations, ufuncs
from dlplugins.ops.checks import bounded
from dlplugins.ops.elementwise import cast, chain, floating
from dlplugins.ops.reductions import axes_of
from dlplugins.ops.shapes import positions


def relu(input: Any) -> Value:
    """`max(x, 0)`, with slope 0 at 0."""
    return activations.relu(as_value(input))


def sigmoid(input: Any) -> Value:
    """`1 / (1 + exp(-x))`, with no overflow."""
    return activations.sigmoid(floating(input))


def tanh(input: Any) -> Value:
    return np.tanh(floating(input))


def softmax(input: Any, axis: Any = -1) -> Value:
    """`exp(x) / sum(exp(x))`. A row that is all -inf gives zeros."""
    x = floating(input)
    return activations.softmax(x, axes=axes_of(x, axis))


def log_softmax(input: Any, axis: Any = -1) -> Value:
    """`x - log(sum(exp(x)))`."""
    x = floating(input)
    return activations.log_softmax(x, axes=axes_of(x, axis))


def logsumexp(input: Any, axis: Any = None, keepdims: bool = False) -> Value:
    """`log(sum(exp(x)))`, over every axis by default. Of nothing but -inf, it is -inf."""
    x = floating(input)
    with np.errstate(divide="ignore"):
        return activations.logsumexp(x, axes=axes_of(x, axis), keepdims=bool(keepdims))


def softplus(input: Any, beta: float = 1.0) -> Value:
    """`log(1 + exp(beta * x)) / beta`, with no overflow."""
    x = floating(input)
    return activations.softplus(x) if beta == 1 else activations.softplus(x * beta) / beta


def erf(input: Any) -> Value:
    """The error function."""
    return ufuncs.erf(floating(input))


def one_hot(tensor: Any, num_classes: int, dtype: Any = np.int64) -> Value:
    """A new last axis, which is 1 at each label and 0 elsewhere."""
    return cast(is_label(as_value(tensor), positive("num_classes", num_classes)), dtype)


def is_label(labels: Value, classes: int) -> Value:
    safe = bounded(labels, size=classes, wraps=False, noun="label")
    return safe[..., None] == positions(safe, shape=(classes,))


def leaky_relu(input: Any, negative_slope: float = 0.01) -> Value:
    x = floating(input)
    return np.where(x > 0, x, x * negative_slope)


def elu(input: Any, alpha: float = 1.0) -> Value:
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""
    x = floating(input)
    return np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0, x)))


def _normal_cdf(x: Value) -> Value:
    return 0.5 + 0.5 * ufuncs.erf(x * math.sqrt(0.5))


@Composite
def _gelu(x: Value) -> Value:
    return chain(_normal_cdf(x), x)


@_gelu.derivative
def _(delta: Value, out: Value, x: Value) -> Sequence[Value]:
    return [chain(delta, _normal_cdf(x) + x * np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))]


@Composite
def _gelu_tanh(x: Value) -> Value:
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    return x * activations.sigmoid(x * (1 + 0.044715 * x * x) * (2 * math.sqrt(2 / math.pi)))


def gelu(input: Any, approximate: str = "none") -> Value:
    """`x` times the normal distribution function of `x`, exact or by its "tanh" approximation."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f'`approximate` must be "none" or "tanh", not {approximate!r}.')
    return (_gelu if approximate == "none" else _gelu_tanh)(floating(input))


def silu(input: Any) -> Value:
    """`x * sigmoid(x)`."""
    x = floating(input)
    return x * activations.sigmoid(x)


def mish(input: Any) -> Value:
    """`x * tanh(softplus(x))`."""
    x = floating(input)
    return x * np.tanh(activations.softplus(x))


@Composite
def _sparsemax(x: Value) -> Value:
    peak = x.max(-1, keepdims=True)
    x = x - np.where(peak == -math.inf, 0, peak)
    # Anything 1 below the top is outside the support.
    ranked = np.sort(np.maximum(x, -1))[..., ::-1]
    sizes = np.arange(1, x.shape[-1] + 1, dtype=x.dtype)
    return np.maximum(x - ((ranked.cumsum(-1) - 1) / sizes).max(-1, keepdims=True), 0)


@_sparsemax.derivative
def _(delta: Value, out: Value, x: Value) -> Sequence[Value]:
    inside, support = np.where(out > 0, delta, 0), cast(out > 0, x.dtype).sum(-1, keepdims=True)
    shared = inside.sum(-1, keepdims=True) / np.maximum(support, 1)
    return [np.where(out > 0, delta - shared, 0)]


def sparsemax(input: Any, axis: int = -1) -> Value:
    """The nearest point of the probability simplex (Martins and Astudillo, 2016).

    A row that is all -inf gives zeros.
    """
    return np.moveaxis(_sparsemax(np.moveaxis(floating(input), axis, -1)), -1, axis)
