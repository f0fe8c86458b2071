"""What Shampoo, SOAP and K-FAC share: a factor for each side of a weight, taken as a matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dlplugins import Count, State, Value, only_if
from plugins_contrib.adam import AdamW


class Kronecker(AdamW):
    """A weight of more than two axes is taken as the matrix (first axis, the rest). The two parts
    of a complex matrix lie side by side in it.

    A side longer than `largest_factor`, such as a vocabulary, has no factor. A weight with none,
    such as a bias, is left to AdamW. Factors are decomposed at a weight's first update, and then
    once in `precondition_every`.
    """

    precondition_every: Count = 10
    largest_factor: Count = 1024


def _sides(weight: Any) -> list[int]:
    """The size of each factor, or 0 where there is none."""
    if weight.ndim - weight.is_complex < 2 or not weight.size:
        return [0, 0]
    largest = weight.hp.largest_factor
    return [n if n <= largest else 0 for n in (len(weight), weight.size // len(weight))]


def factor(side: int) -> State:
    """Square `State` for one side. It is empty if that side has no factor."""

    def start(weight: Any) -> Value:
        return np.zeros([_sides(weight)[side]] * 2, np.promote_types(weight.dtype, "f4"))

    return State(start)


def as_matrix(x: Value) -> Value:
    return x.reshape(len(x), -1)


def gathered(left: Value, right: Value, x: Value, kept: float) -> tuple[Value, Value]:
    """Moving averages of `x @ x.T` and of `x.T @ x`."""
    return (
        kept * left + (1 - kept) * (x @ x.T) if left.size else left,
        kept * right + (1 - kept) * (x.T @ x) if right.size else right,
    )


def between(left: Value, x: Value, right: Value) -> Value:
    x = left @ x if left.size else x
    return x @ right if right.size else x


def when_due(weight: Any, updates: Value, refresh: Callable[[], None]) -> None:
    only_if(updates % weight.hp.precondition_every == 0, refresh)


def with_unit_trace(x: Value) -> Value:
    """Zeros if it is not finite, so that the step's own check, and not LAPACK, reports that."""
    trace = np.trace(x.astype(float))
    is_usable = np.isfinite(trace) & (trace > 0)
    scaled = np.where(is_usable & np.isfinite(x), x / np.where(is_usable, trace, 1), 0)
    return scaled.astype(x.dtype)


def grafted(direction: Value, onto: Value) -> Value:
    """`direction`, with the shape and the norm of `onto`."""
    own, wanted = (np.sqrt(np.sum(np.square(x.astype(float)))) for x in (direction, onto))
    scale = wanted / np.maximum(own, 1e-30)
    scaled: Value = direction.reshape(onto.shape) * scale.astype(direction.dtype)
    return scaled
