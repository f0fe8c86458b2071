"""Activations."""

from typing import Any

import numpy as np

from dlplugins.graph.op import as_value
from dlplugins.graph.spec import Value
from dlplugins.ops import activations
from dlplugins.ops.elementwise import floating
from dlplugins.ops.reductions import axes_of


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
