"""Activations."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.node import Node
from dlplugins.graph.op import Flags, Linearized, Values, as_value
from dlplugins.graph.op_types import Composite, Rule
from dlplugins.graph.spec import Named, Value
from dlplugins.nn.convolution import positive
from dlplugins.ops import activations, special
from dlplugins.ops.checks import bounded
from dlplugins.ops.elementwise import cast, chain, floating, require_real
from dlplugins.ops.ordering import stored
from dlplugins.ops.reductions import axes_of
from dlplugins.ops.shapes import arange, normal_axis, positions, sliced
from dlplugins.plugins.differentiable import Data, Ints, Output

_CUBIC, _STEEPNESS = 0.044715, 2 * math.sqrt(2 / math.pi)


def relu(input: Data) -> Output:
    """`max(x, 0)`, with slope 0 at 0."""
    return activations.relu(input if isinstance(input, Node) else require_real(as_value(input)))


def sigmoid(input: Data) -> Output:
    """`1 / (1 + exp(-x))`, with no overflow."""
    return activations.sigmoid(floating(input))


def tanh(input: Data) -> Output:
    return np.tanh(floating(input))


def softmax(input: Data, axis: Ints | None = -1) -> Output:
    """`exp(x) / sum(exp(x))`. A row that is all -inf gives zeros."""
    x = floating(input)
    return activations.softmax(x, axes=axes_of(x, axis))


def log_softmax(input: Data, axis: Ints | None = -1) -> Output:
    """`x - log(sum(exp(x)))`."""
    x = floating(input)
    return activations.log_softmax(x, axes=axes_of(x, axis))


def logsumexp(input: Data, axis: Ints | None = None, keepdims: bool = False) -> Output:
    """`log(sum(exp(x)))`, over every axis by default. Of nothing but -inf, it is -inf."""
    x = floating(input)
    with np.errstate(divide="ignore"):
        return activations.logsumexp(x, axes=axes_of(x, axis), keepdims=bool(keepdims))


def softplus(input: Data, beta: float = 1.0) -> Output:
    """`log(1 + exp(beta * x)) / beta`, with no overflow."""
    x = floating(input)
    return activations.softplus(x) if beta == 1 else activations.softplus(x * beta) / beta


def erf(input: Data) -> Output:
    """The error function."""
    return special.erf(floating(input))


def one_hot(tensor: Data, num_classes: int, dtype: DTypeLike = np.int64) -> Output:
    """A new last axis, which is 1 at each label and 0 elsewhere."""
    return cast(is_label(as_value(tensor), positive("num_classes", num_classes)), dtype)


def is_label(labels: Value, classes: int) -> Value:
    safe = bounded(labels, size=classes, wraps=False, noun="label")
    matches: Value = safe[..., None] == positions(safe, shape=(classes,))
    return matches


def leaky_relu(input: Data, negative_slope: float = 0.01) -> Output:
    x = floating(input)
    return np.where(x > 0, x, x * negative_slope)


def elu(input: Data, alpha: float = 1.0) -> Output:
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""
    x = floating(input)
    return np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0, x)))


def celu(input: Data, alpha: float = 1.0) -> Output:
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` below."""
    if not isinstance(alpha, Node) and alpha == 0:
        raise ArgumentError("The `alpha` of celu cannot be 0.")
    x = floating(input)
    return np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0, x) / alpha))


def selu(input: Data) -> Output:
    """An `elu`, scaled to keep a mean of 0 and a variance of 1 (Klambauer et al., 2017)."""
    return 1.0507009873554805 * elu(input, 1.6732632423543772)


def softsign(input: Data) -> Output:
    """`x / (1 + abs(x))`."""
    x = floating(input)
    return x / (1 + np.abs(x))


def tanhshrink(input: Data) -> Output:
    """`x - tanh(x)`."""
    x = floating(input)
    return x - np.tanh(x)


def log_sigmoid(input: Data) -> Output:
    """`log(sigmoid(x))`, with no overflow."""
    return -activations.softplus(-floating(input))


logsigmoid = log_sigmoid


def softmin(input: Data, axis: Ints | None = -1) -> Output:
    """`softmax(-x)`."""
    return softmax(-floating(input), axis)


def glu(input: Data, axis: int = -1) -> Output:
    """The first half of `axis`, times the sigmoid of the second."""
    x = floating(input)
    axis = normal_axis(axis, x.ndim)
    half, odd = divmod(x.shape[axis], 2)
    if odd:
        raise ShapeError(f"glu cannot halve axis {axis} of {x.shape}: its length is odd.")
    gates = activations.sigmoid(sliced(x, axis, slice(half, None)))
    return sliced(x, axis, slice(half)) * gates


def _normal_cdf(x: Value) -> Value:
    return 0.5 + 0.5 * special.erf(x * math.sqrt(0.5))


class _Activation(Composite):
    """Its slope is found with its value, so that a step keeps that alone, and not several arrays."""

    def __init__(self, function: Rule, slope: Rule) -> None:
        super().__init__(function)
        self._slope = slope
        self.derivative(lambda delta, out, x: [chain(delta, slope(x))])

    def linearize(
        self, operands: Values, wanted: Flags, params: Named, out: Value | None
    ) -> Linearized[Any]:
        out, slope = self(*operands) if out is None else out, stored(self._slope(*operands))
        return out, lambda delta: [chain(delta, slope)]


def _gelu_slope(x: Value) -> Value:
    return _normal_cdf(x) + x * np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


@partial(_Activation, slope=_gelu_slope)
def _gelu(x: Value) -> Value:
    return chain(_normal_cdf(x), x)


def _gated_slope(x: Value, logit: Value, rate: Value | float) -> Value:
    """Of `x * sigmoid(logit)`, where `rate` is the slope of `logit`."""
    gate = activations.sigmoid(logit)
    return gate + chain(gate * (1 - gate), x * rate)


def _tanh_logit(x: Value) -> Value:
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    return x * (1 + _CUBIC * x * x) * _STEEPNESS


def _gelu_tanh_slope(x: Value) -> Value:
    return _gated_slope(x, _tanh_logit(x), (1 + 3 * _CUBIC * x * x) * _STEEPNESS)


@partial(_Activation, slope=_gelu_tanh_slope)
def _gelu_tanh(x: Value) -> Value:
    return x * activations.sigmoid(_tanh_logit(x))


@partial(_Activation, slope=lambda x: _gated_slope(x, x, 1.0))
def _silu(x: Value) -> Value:
    return x * activations.sigmoid(x)


def gelu(input: Data, approximate: str = "none") -> Output:
    """`x` times the normal distribution function of `x`, exact or by its "tanh" approximation."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f'`approximate` must be "none" or "tanh", not {approximate!r}.')
    return (_gelu if approximate == "none" else _gelu_tanh)(floating(input))


def silu(input: Data) -> Output:
    """`x * sigmoid(x)`."""
    return _silu(floating(input))


def mish(input: Data) -> Output:
    """`x * tanh(softplus(x))`."""
    x = floating(input)
    return x * np.tanh(activations.softplus(x))


@Composite
def _sparsemax(x: Value) -> Value:
    peak = x.max(-1, keepdims=True)
    x = x - np.where(peak == -math.inf, 0, peak)
    # Anything 1 below the top is outside the support.
    ranked = np.sort(np.maximum(x, -1))[..., ::-1]
    sizes = cast(arange(x.shape[-1]) + 1, x.dtype)
    threshold: Value = ((ranked.cumsum(-1) - 1) / sizes).max(-1, keepdims=True)
    return np.maximum(x - threshold, 0)


@_sparsemax.derivative
def _(delta: Value, out: Value, x: Value) -> Sequence[Value]:
    inside, support = np.where(out > 0, delta, 0), cast(out > 0, x.dtype).sum(-1, keepdims=True)
    shared = inside.sum(-1, keepdims=True) / np.maximum(support, 1)
    return [np.where(out > 0, delta - shared, 0)]


def sparsemax(input: Data, axis: int = -1) -> Output:
    """The nearest point of the probability simplex (Martins and Astudillo, 2016).

    A row that is all -inf gives zeros.
    """
    return np.moveaxis(_sparsemax(np.moveaxis(floating(input), axis, -1)), -1, axis)  # type: ignore[type-var]
