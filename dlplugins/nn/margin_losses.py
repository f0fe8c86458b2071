"""Losses that ask for a margin between scores or distances."""

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_value
from dlplugins.graph.spec import Value
from dlplugins.nn.activations import is_label
from dlplugins.nn.losses import Reduction, paired, reduced, with_target
from dlplugins.ops.activations import relu, softplus
from dlplugins.ops.checks import guarded
from dlplugins.ops.elementwise import cast, floating
from dlplugins.ops.shapes import shape_of
from dlplugins.plugins.differentiable import Data, Output


def _hinge(x: Value) -> Value:
    """Unlike `relu`, it has a slope at 0, so that scores which start out equal move apart."""
    return np.where(x < 0, 0, x)


def _signs(loss: str, y: Value) -> Value:
    """Labels of 0 and 1 would train without complaint, and learn the wrong thing."""
    message = f"A target of {loss} must be 1 or -1. For labels of 0 and 1, pass `2 * labels - 1`."
    return guarded(y, np.abs(y) == 1, error=ArgumentError, message=message)


def _alike(loss: str, *inputs: Data) -> list[Value]:
    values = list(map(floating, inputs))
    if any(each.shape != values[0].shape for each in values):
        shapes = " and ".join(str(each.shape) for each in values)
        raise ShapeError(f"{loss} needs inputs of one shape, not {shapes}.")
    return values


def _one_for_each_row(loss: str, x: Value, target: Value) -> None:
    if not x.ndim or shape_of(target) != x.shape[:-1]:
        raise ShapeError(
            f"{loss} needs one target for each row along the last axis, but the input is {x.shape} "
            f"and the target {shape_of(target)}."
        )


def margin_ranking_loss(
    input1: Data, input2: Data, target: Data, margin: float = 0.0, *, reduction: Reduction = "mean"
) -> Output:
    """`max(0, margin - target * (input1 - input2))`. A target of 1 ranks `input1` higher."""
    first, second = _alike("margin_ranking_loss", input1, input2)
    lead, y = paired("margin_ranking_loss", first - second, target)
    return reduced(_hinge(margin - y * lead), reduction)


def hinge_embedding_loss(
    input: Data, target: Data, margin: float = 1.0, *, reduction: Reduction = "mean"
) -> Output:
    """`input` where the target is 1, and `max(0, margin - input)` where it is -1."""
    x, y = paired("hinge_embedding_loss", input, target)
    is_alike = _signs("hinge_embedding_loss", y) > 0
    return reduced(np.where(is_alike, x, _hinge(margin - x)), reduction)


def soft_margin_loss(input: Data, target: Data, *, reduction: Reduction = "mean") -> Output:
    """`log(1 + exp(-target * input))`, with no overflow, for targets of 1 and -1."""
    x, y = paired("soft_margin_loss", input, target)
    return reduced(softplus(-_signs("soft_margin_loss", y) * x), reduction)


def cosine_embedding_loss(
    input1: Data, input2: Data, target: Data, margin: float = 0.0, *, reduction: Reduction = "mean"
) -> Output:
    """`1 - cos` of two rows where the target is 1, and `max(0, cos - margin)` where it is -1."""
    a, b = _alike("cosine_embedding_loss", input1, input2)
    a, y = with_target(a, target)
    _one_for_each_row("cosine_embedding_loss", a, y)
    squares = ((a * a).sum(-1) + 1e-12) * ((b * b).sum(-1) + 1e-12)
    cosine = (a * b).sum(-1) / np.sqrt(squares)
    is_alike = _signs("cosine_embedding_loss", y) > 0
    return reduced(np.where(is_alike, 1 - cosine, _hinge(cosine - margin)), reduction)


def triplet_margin_loss(
    anchor: Data,
    positive: Data,
    negative: Data,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: Reduction = "mean",
) -> Output:
    """`max(0, margin + d(anchor, positive) - d(anchor, negative))`, by the last axis's `p`-norm.

    With `swap`, the negative's distance is from the nearer of the other two.
    """
    if not isinstance(margin, Node) and not margin > 0:
        raise ArgumentError(f"The `margin` of triplet_margin_loss must be positive, not {margin}.")
    centre, near, far = _alike("triplet_margin_loss", anchor, positive, negative)
    if not centre.ndim:
        raise ShapeError("triplet_margin_loss needs rows along a last axis, not scalars.")

    def distance(a: Value, b: Value) -> Value:
        return np.linalg.norm(a - b + eps, p, -1)  # type: ignore[no-any-return]

    apart = distance(centre, far)
    apart = np.minimum(apart, distance(near, far)) if swap else apart
    return reduced(_hinge(margin + distance(centre, near) - apart), reduction)


def multi_margin_loss(
    input: Data,
    target: Data,
    p: int = 1,
    margin: float = 1.0,
    weight: Data | None = None,
    *,
    reduction: Reduction = "mean",
) -> Output:
    """`max(0, margin - input[target] + input[i]) ** p`, summed over the other classes `i`, and
    divided by the number of classes. A `weight` scales each row by that of its target.
    """
    if p not in (1, 2):
        raise ArgumentError(f"The `p` of multi_margin_loss must be 1 or 2, not {p}.")
    x, labels = with_target(input, target)
    _one_for_each_row("multi_margin_loss", x, labels)
    is_target = is_label(labels, x.shape[-1])
    right = np.where(is_target, x, 0).sum(-1, keepdims=True)
    shortfalls = np.where(is_target, 0, relu(margin - right + x))
    losses = (shortfalls if p == 1 else shortfalls * shortfalls).mean(-1)
    if weight is not None:
        gains = cast(as_value(weight), x.dtype)
        if gains.shape != x.shape[-1:]:
            raise ShapeError(
                f"There are {x.shape[-1]} classes, but `weight` has the shape {gains.shape}."
            )
        losses = losses * np.where(is_target, gains, 0).sum(-1)
    return reduced(losses, reduction)
