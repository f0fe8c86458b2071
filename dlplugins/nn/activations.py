"""Activations."""

from typing import Any

import numpy as np

from dlplugins.graph.op import as_value
from dlplugins.graph.spec import Value
from dlplugins.ops import activations, ufuncs
from dlplugins.ops.checks import bounded
from dlplugins.ops.elementwise import cast, floating
from dlplugins.ops.reductions import axes_of
from dlplugins.ops.shapes import integers, positions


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
    return cast(is_label(as_value(tensor), integers(num_classes, "`num_classes`")[0]), dtype)


def is_label(labels: Value, classes: int) -> Value:
    safe = bounded(labels, size=classes, wraps=False, noun="label")
    return safe[..., None] == positions(safe, shape=(classes,))
