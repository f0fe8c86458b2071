"""Losses. None of them broadcasts: a target of the wrong shape is an error."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_node, as_operand, as_value
from dlplugins.graph.op_types import Composite
from dlplugins.graph.spec import Value
from dlplugins.ops.activations import sigmoid, softplus
from dlplugins.ops.checks import guarded
from dlplugins.ops.elementwise import astype, cast, chain, floating, log, log1p
from dlplugins.ops.indexing import gather, index
from dlplugins.ops.reductions import mean, total
from dlplugins.ops.shapes import broadcast, reshape, select, shape_of, transpose
from dlplugins.plugins.differentiable import Data, Output

Reduction = Literal["mean", "sum", "none"]

_REARRANGING = (astype, broadcast, gather, index, reshape, select, transpose)


def reduced(losses: Value, reduction: str) -> Value:
    if reduction == "mean":
        return mean(losses, axes=tuple(range(losses.ndim)), keepdims=False)
    if reduction == "sum":
        return total.over(losses)
    if reduction == "none":
        return losses
    raise ArgumentError(f'`reduction` must be "mean", "sum" or "none", not {reduction!r}.')


def with_target(input: Data, target: Data) -> tuple[Value, Value]:
    x = floating(input)
    return x, as_operand(target) if isinstance(x, Node) else as_value(target)


def paired(loss: str, input: Data, target: Data) -> tuple[Value, Value]:
    """Both in one shape. The target takes the input's dtype, so float64 data costs no speed."""
    x, y = with_target(input, target)
    if shape_of(x) != shape_of(y):
        raise ShapeError(
            f"{loss} needs an input and a target of one shape, not {shape_of(x)} and {shape_of(y)}. "
            "Broadcasting would compare every row with every other: reshape one of them."
        )
    return x, cast(y, x.dtype)


def mse_loss(input: Data, target: Data, *, reduction: Reduction = "mean") -> Output:
    """`(input - target) ** 2`."""
    x, y = paired("mse_loss", input, target)
    return reduced(np.square(x - y), reduction)


def l1_loss(input: Data, target: Data, *, reduction: Reduction = "mean") -> Output:
    """`abs(input - target)`."""
    x, y = paired("l1_loss", input, target)
    return reduced(np.abs(x - y), reduction)


def huber_loss(
    input: Data, target: Data, reduction: Reduction = "mean", delta: float = 1.0
) -> Output:
    """Half the squared error within `delta` of the target, and linear beyond."""
    if not isinstance(delta, Node) and not delta > 0:
        raise ArgumentError(f"The `delta` of huber_loss must be positive, not {delta}.")
    x, y = paired("huber_loss", input, target)
    error = x - y
    is_near, squared = np.abs(error) < delta, 0.5 * error * error
    losses = np.where(is_near, squared, delta * (np.abs(error) - 0.5 * delta))
    return reduced(losses, reduction)


def smooth_l1_loss(
    input: Data, target: Data, *, reduction: Reduction = "mean", beta: float = 1.0
) -> Output:
    """`huber_loss` with `delta=beta`, divided by `beta`. At 0 it is `l1_loss`."""
    if not isinstance(beta, Node) and not beta >= 0:
        raise ArgumentError(f"The `beta` of smooth_l1_loss cannot be negative, as {beta} is.")
    x, y = paired("smooth_l1_loss", input, target)
    error = np.abs(x - y)
    if not isinstance(beta, Node) and beta == 0:
        return reduced(error, reduction)
    losses = np.where(error < beta, 0.5 * np.square(x - y) / beta, error - 0.5 * beta)
    return reduced(losses, reduction)


def _weighted(losses: Value, weight: Data | None) -> Value:
    if weight is None:
        return losses
    weight = cast(as_value(weight), losses.dtype)
    both = zip(weight.shape[::-1], losses.shape[::-1], strict=False)
    if weight.ndim > losses.ndim or any(n not in (1, m) for n, m in both):
        raise ShapeError(f"A weight of shape {weight.shape} cannot weigh losses of {losses.shape}.")
    return losses * np.broadcast_to(weight, losses.shape)


def _probabilities(x: Value, what: str, slack: float = 0.0) -> Value:
    """NaN passes, to be named by the step's own check."""
    message = f"{what} must be from 0 to 1."
    return guarded(x, ~((x < -slack) | (x > 1 + slack)), error=ArgumentError, message=message)


def shares_of(target: Value, loss: str) -> Value:
    """A target that gives each class its probability, which may be a little off from rounding."""
    what = f"A target of {loss} that is shaped like the input holds probabilities, not labels, and"
    return _probabilities(target, what, slack=1e-3)


def binary_cross_entropy_with_logits(
    input: Data,
    target: Data,
    weight: Data | None = None,
    *,
    reduction: Reduction = "mean",
    pos_weight: Data | None = None,
) -> Output:
    """`binary_cross_entropy(sigmoid(input), target)`, with no overflow."""
    x, y = paired("binary_cross_entropy_with_logits", input, target)
    y = _probabilities(y, "The target of a binary cross-entropy")
    losses = chain(_weighted(y, pos_weight), softplus(-x)) + chain(1 - y, softplus(x))
    return reduced(_weighted(losses, weight), reduction)


@Composite
def _log_likelihood(p: Value, of_failure: bool) -> Value:
    with np.errstate(divide="ignore"):
        return np.maximum(log1p(-p) if of_failure else log(p), -100)


@_log_likelihood.derivative
def _(delta: Value, out: Value, p: Value, of_failure: bool) -> Sequence[Value]:
    """The slope stops where PyTorch's does: not at 0, and with a square that float32 can hold."""
    least = max(1e-12, float(np.finfo(p.dtype).tiny))
    slope = 1 / np.maximum(1 - p if of_failure else p, least)
    return [chain(delta, -slope if of_failure else slope)]


def _logits_behind(p: Node) -> tuple[Value, tuple[Node, ...]] | None:
    """If `p` is a sigmoid's result, perhaps rearranged: its logits, and the nodes since those."""
    path: list[Node] = []
    while p.dtype.kind == "f" and p.op in _REARRANGING:
        path.append(p)
        p = p.operands[0]
    if p.op is not sigmoid or (path and path[0].hp is not p.hp):
        return None
    logits: Value = p.operands[0]
    for node in reversed(path):
        logits = node.op(logits, *node.operands[1:], **dict(node.params))
    return logits, (*path, p)


def binary_cross_entropy(
    input: Data, target: Data, weight: Data | None = None, *, reduction: Reduction = "mean"
) -> Output:
    """`-(target * log(input) + (1 - target) * log(1 - input))`.

    After a sigmoid, even a reshaped or indexed one, it is exact. Otherwise each logarithm stops at
    -100, and its slope at 1e12.
    """
    p, y = paired("binary_cross_entropy", input, target)
    y = _probabilities(y, "The target of a binary cross-entropy")
    if isinstance(p, Node) and (found := _logits_behind(p)):
        logits, skipped = found
        logs = [-softplus(-logits), -softplus(logits)]
        for stable, of_failure in zip(logs, (False, True), strict=True):
            naive = Node(_log_likelihood, (p,), (("of_failure", of_failure),), p.spec)
            as_node(stable).written_as = (naive, skipped)
    else:
        p = _probabilities(p, "The input of binary_cross_entropy, unlike logits,")
        logs = [_log_likelihood(p, of_failure=each) for each in (False, True)]
    return reduced(_weighted(-(y * logs[0] + (1 - y) * logs[1]), weight), reduction)


def kl_div(
    input: Data, target: Data, *, reduction: str = "mean", log_target: bool = False
) -> Output:
    """`target * (log(target) - input)`, for an input of log-probabilities.

    As in PyTorch, "mean" is over elements; the divergence for each row is "batchmean".
    """
    x, y = paired("kl_div", input, target)
    y = y if log_target else shares_of(y, "kl_div")
    with np.errstate(all="ignore"):
        losses = chain(np.exp(y), y - x) if log_target else chain(y, np.log(y + (y == 0)) - x)
    return total.over(losses) / len(x) if reduction == "batchmean" else reduced(losses, reduction)


def cosine_similarity(x1: Data, x2: Data, axis: int = 1, eps: float = 1e-8) -> Output:
    both = np.broadcast_arrays(floating(x1), floating(x2))
    a, b = (x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), eps) for x in both)
    return (a * b).sum(axis)
