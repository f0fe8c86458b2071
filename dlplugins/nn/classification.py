"""Losses and metrics over classes, which lie on the last axis."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.arrays import GpuArray
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_value
from dlplugins.graph.op_types import Composite, LazyDeltas
from dlplugins.graph.spec import Value, spec_of
from dlplugins.nn.activations import is_label
from dlplugins.nn.losses import Reduction, reduced, shares_of, with_target
from dlplugins.ops.activations import log_softmax, softmax
from dlplugins.ops.checks import bounded, guarded
from dlplugins.ops.elementwise import cast, chain, floating
from dlplugins.ops.reductions import total
from dlplugins.ops.shapes import shape_of
from dlplugins.plugins.differentiable import Data, Output


def _over_classes(x: Value, keepdims: bool = False) -> Value:
    return total(x, axes=(x.ndim - 1,), keepdims=keepdims)


@Composite
def _against_logits(logits: Value, shares: Value) -> Value:
    """`-sum(shares * log_softmax(logits))`. A class with no share may have a logit of -inf."""
    return _against_logs(log_softmax(logits, axes=(logits.ndim - 1,)), shares)


@_against_logits.derivative
def _(delta: Value, out: Value, logits: Value, shares: Value) -> LazyDeltas:
    last, delta = (logits.ndim - 1,), delta[..., None]
    return [
        lambda: chain(delta, softmax(logits, axes=last) * _over_classes(shares, True) - shares),
        lambda: chain(delta, -log_softmax(logits, axes=last)),
    ]


def _against_logs(logs: Value, shares: Value) -> Value:
    return 0 - _over_classes(chain(shares, logs))


def _require_labels(name: str, scores: Value, labels: Value) -> None:
    if not shape_of(scores) or shape_of(labels) != shape_of(scores)[:-1]:
        raise ShapeError(
            f"{name} needs one label for each row of scores, whose classes are on the last "
            f"axis, but the scores are {shape_of(scores)} and the labels {shape_of(labels)}."
        )


def _counted(labels: Value, ignore_index: int) -> tuple[Value, Value]:
    """Which labels count, and the labels with class 0 for those that do not."""
    labels = labels if labels.dtype.kind == "f" else cast(labels, np.int64)
    counts = labels != ignore_index
    return counts, np.where(counts, labels, 0)


def _mass(target: Value, *weight: Value, ignore_index: int, dtype: DTypeLike) -> Value:
    """What a mean over labels divides by: how many count, or else the sum of their weights."""
    counts, labels = _counted(target, ignore_index)
    if not weight:
        return total.over(cast(counts, dtype))
    chosen = is_label(labels, weight[0].shape[0]) & counts[..., None]
    return total.over(cast(chosen, dtype) * cast(weight[0], dtype))


def _is_soft(scores: Value, target: Value) -> bool:
    return shape_of(target) == shape_of(scores) and (shape_of(scores) or [0])[-1] > 1


def _soft(name: str, target: Value) -> Value:
    """A target shaped like the scores, unless it holds labels. A row of zeros is padding."""
    if target.dtype.kind == "f":
        return shares_of(target, name)
    marks = _over_classes(target != 0, keepdims=True)
    is_one_hot = ((target == 0) | (target == 1)) & (marks <= 1 if target.ndim > 1 else marks == 1)
    message = (
        f"A target of {name} that is shaped like the scores must be one-hot along the last axis, "
        f"if it is {target.dtype}. For labels, the scores need one more axis, for the classes. A "
        "single score for each yes or no goes to binary_cross_entropy_with_logits."
    )
    return guarded(target, is_one_hot, error=ArgumentError, message=message)


def _classified(
    scores: Value,
    target: Value,
    *weight: Value,
    of_logits: bool,
    ignore_index: int,
    smoothing: float,
    reduction: str,
) -> Value:
    target, classes = cast(target, spec_of(target).dtype), (shape_of(scores) or [0])[-1]
    if weight and shape_of(weight[0]) != (classes,):
        raise ShapeError(
            f"There are {classes} classes, but `weight` has the shape {shape_of(weight[0])}."
        )
    gains = cast(weight[0], scores.dtype) if weight else 1
    is_soft = of_logits and _is_soft(scores, target)
    if is_soft:
        shares, spread = cast(_soft("cross_entropy", target), scores.dtype) * gains, gains
    else:
        _require_labels("cross_entropy" if of_logits else "nll_loss", scores, target)
        counts, labels = _counted(target, ignore_index)
        shares = cast(is_label(labels, classes) & counts[..., None], scores.dtype) * gains
        spread = cast(counts[..., None], scores.dtype) * gains
    smoothed = shares * (1 - smoothing) + spread * (smoothing / classes) if smoothing else shares
    against = _against_logits if of_logits else _against_logs
    if reduction != "mean" or is_soft or not target.size:
        return reduced(against(scores, smoothed), reduction)
    # It comes first, so that a row's delta need not wait for the other rows' losses.
    mass = _mass(target, *weight, ignore_index=ignore_index, dtype=scores.dtype)
    divisor = np.where(mass == 0, 1, mass)  # A batch in which nothing counts teaches nothing.
    return total.over(against(scores, smoothed)) / divisor


_cross_entropy = Composite(partial(_classified, of_logits=True), "cross_entropy")
_nll_loss = Composite(partial(_classified, of_logits=False, smoothing=0.0), "nll_loss")


def is_mean_over_labels(layer: Node) -> bool:
    is_mean = layer.op in (_cross_entropy, _nll_loss) and ("reduction", "mean") in layer.params
    return is_mean and not _is_soft(*layer.operands[:2])


def labels_counted(mean: Node, value_of: Callable[[Node], Value]) -> tuple[float, float]:
    """How many labels a mean over them takes in, and what it divides by."""
    labels, *weight = [
        np.asarray(x.source) if isinstance(x.source, np.ndarray | GpuArray) else value_of(x)
        for x in mean.operands[1:]
    ]
    ignored = dict(mean.params)["ignore_index"]
    count = float(np.count_nonzero(labels != ignored))
    if not weight:
        return count, count
    return count, float(_mass(np.asarray(labels), *weight, ignore_index=ignored, dtype=float))


def divisor_of(mean: Node, value_of: Callable[[Node], Value]) -> Value:
    """What a mean over labels divides by, from the values of its operands, which may be traced."""
    ignored = dict(mean.params)["ignore_index"]
    return _mass(*map(value_of, mean.operands[1:]), ignore_index=ignored, dtype=float)


def cross_entropy(
    input: Data,
    target: Data,
    weight: Data | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Output:
    """`-log(softmax(input))[target]`.

    A target shaped like the logits holds probabilities; if it is not floats, its rows are one-hot.
    """
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"`label_smoothing` must be from 0 to 1, not {label_smoothing}.")
    operands = (*with_target(input, target), *(() if weight is None else [as_value(weight)]))
    return _cross_entropy(
        *operands, ignore_index=ignore_index, smoothing=float(label_smoothing), reduction=reduction
    )


def nll_loss(
    input: Data,
    target: Data,
    weight: Data | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Output:
    """`-input[target]`, for an input of log-probabilities."""
    operands = (*with_target(input, target), *(() if weight is None else [as_value(weight)]))
    return _nll_loss(*operands, ignore_index=ignore_index, reduction=reduction)


@Composite
def _accuracy(scores: Value, target: Value, ignore_index: int) -> Value:
    if shape_of(target) == shape_of(scores) and scores.ndim > 1 and scores.shape[-1] > 1:
        rows = _soft("accuracy", target)
        target = np.where((rows != 0).any(-1), np.argmax(rows, -1), ignore_index)
    _require_labels("accuracy", scores, target)
    if scores.shape[-1] == 1:
        raise ShapeError(
            "accuracy needs a score for each of at least two classes, on the last axis."
        )
    counts, labels = _counted(cast(target, spec_of(target).dtype), ignore_index)
    labels = bounded(labels, size=scores.shape[-1], wraps=False, noun="label")
    hits = (np.argmax(scores, -1) == labels) & counts
    return total.over(hits) / np.maximum(total.over(counts), 1)


def accuracy(input: Data, target: Data, *, ignore_index: int = -100) -> Output:
    """The share of rows whose highest score is the target's class."""
    return _accuracy(floating(input), as_value(target), ignore_index=ignore_index)
