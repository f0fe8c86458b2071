"""A small front in the style of TensorFlow 1, on forward mode: `import dlplugins.tf1 as tf`."""

import operator
from collections.abc import Callable

import numpy as np
from numpy import float32, float64, int32, int64
from numpy.typing import ArrayLike, DTypeLike

from dlplugins import nn
from dlplugins.graph.arrays import snapshot
from dlplugins.tf1 import train
from dlplugins.tf1.sessions import Initializer, Session
from dlplugins.tf1.tensors import Extents, Placeholder, Tensor, Variable

__all__ = [
    "Session",
    "Tensor",
    "Variable",
    "add",
    "constant",
    "cos",
    "divide",
    "exp",
    "float32",
    "float64",
    "global_variables_initializer",
    "int32",
    "int64",
    "log",
    "matmul",
    "multiply",
    "placeholder",
    "pow",
    "reduce_mean",
    "reduce_sum",
    "sigmoid",
    "sin",
    "square",
    "subtract",
    "tanh",
    "train",
]


def constant(value: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    data = snapshot(value) if dtype is None else np.asarray(snapshot(value), dtype)
    return Tensor(lambda data: data, data, name=name or "constant")


def placeholder(
    dtype: DTypeLike = float64, shape: Extents = None, name: str | None = None
) -> Tensor:
    """A tensor that each run is fed. An axis that is None in `shape` may have any length."""
    return Placeholder(dtype, shape, name)


def global_variables_initializer() -> Initializer:
    return Initializer()


def _unary(function: Callable[..., object]) -> Callable[..., Tensor]:
    return lambda x, name=None: Tensor(function, x, name=name)


def _binary(function: Callable[..., object]) -> Callable[..., Tensor]:
    return lambda x, y, name=None: Tensor(function, x, y, name=name)


def _reduction(function: Callable[..., object]) -> Callable[..., Tensor]:
    return lambda input_tensor, axis=None, keepdims=False, name=None: Tensor(
        lambda x: function(x, tuple(axis) if isinstance(axis, list) else axis, keepdims=keepdims),
        input_tensor,
        name=name or f"reduce_{function.__name__}",
    )


add, subtract = _binary(operator.add), _binary(operator.sub)
multiply, divide = _binary(operator.mul), _binary(operator.truediv)
pow, matmul = _binary(operator.pow), _binary(operator.matmul)
sin, cos, log, exp = _unary(np.sin), _unary(np.cos), _unary(np.log), _unary(np.exp)
sigmoid, tanh, square = _unary(nn.sigmoid), _unary(np.tanh), _unary(np.square)
reduce_mean, reduce_sum = _reduction(np.mean), _reduction(np.sum)
