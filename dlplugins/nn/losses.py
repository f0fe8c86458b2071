"""Losses. None of them broadcasts: a target of the wrong shape is an error."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.kinds import Composite
from dlplugins.graph.op import as_value
from dlplugins.graph.spec import Value
from dlplugins.nn.activations import is_label
from dlplugins.ops.activations import log_softmax, softmax
from dlplugins.ops.elementwise import cast, chain, floating
from dlplugins.ops.reductions import mean, total
from dlplugins.ops.shapes import shape_of

Reduction = Literal["mean", "sum", "none"]


def reduced(losses: Value, reduction: Reduction) -> Value:
    if reduction == "mean":
        return mean(losses, axes=tuple(range(losses.ndim)), keepdims=False)
    if reduction == "sum":
        return total.over(losses)
    if reduction == "none":
        return losses
    raise ArgumentError(f'`reduction` must be "mean", "sum" or "none", not {reduction!r}.')


def paired(loss: str, input: Any, target: Any) -> tuple[Value, Value]:
    """Both in one shape. The target takes the input's dtype, so float64 data costs no speed."""
    x, y = floating(input), as_value(target)
    if shape_of(x) != shape_of(y):
        raise ShapeError(
            f"{loss} needs an input and a target of one shape, not {shape_of(x)} and {shape_of(y)}. "
            "Broadcasting would compare every row with every other: reshape one of them."
        )
    return x, cast(y, x.dtype)


def mse_loss(input: Any, target: Any, *, reduction: Reduction = "mean") -> Value:
    """`(input - target) ** 2`."""
    x, y = paired("mse_loss", input, target)
    return reduced(np.square(x - y), reduction)


@Composite
def _cross_entropy(logits: Value, labels: Value) -> Value:
    if not shape_of(logits) or shape_of(labels) != shape_of(logits)[:-1]:
        raise ShapeError(
            f"cross_entropy needs one label for each row of logits, whose classes are on the last "
            f"axis, but the logits are {shape_of(logits)} and the labels {shape_of(labels)}."
        )
    last = (logits.ndim - 1,)
    chosen = np.where(is_label(labels, logits.shape[-1]), log_softmax(logits, axes=last), 0)
    return -total(chosen, axes=last, keepdims=False)


@_cross_entropy.derivative
def _(delta: Value, out: Value, logits: Value, labels: Value) -> Sequence[Value]:
    error = softmax(logits, axes=(logits.ndim - 1,)) - cast(
        is_label(labels, logits.shape[-1]), logits.dtype
    )
    return [chain(delta[..., None], error), None]


def cross_entropy(input: Any, target: Any, *, reduction: Reduction = "mean") -> Value:
    """`-log(softmax(input))[target]`, for logits with the classes on the last axis."""
    return reduced(_cross_entropy(floating(input), as_value(target)), reduction)
