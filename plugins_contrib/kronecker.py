"""What Shampoo, SOAP and K-FAC share: a factor for each side of a weight, taken as a matrix."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dlplugins import Count, State, UnsupportedError, Value, only_if
from plugins_contrib.adam import AdamW
from plugins_contrib.stacks import Stack, Stacks, norms


class Kronecker(AdamW, Stacks):  # type: ignore[misc]
    """A weight of more than two axes is taken as the matrix (first axis, the rest). The two parts
    of a complex matrix lie side by side in it.

    A side longer than `largest_factor`, such as a vocabulary, has no factor. A weight with none,
    such as a bias, is left to AdamW. Factors are decomposed at a weight's first update, and then
    once in `precondition_every`.
    """

    precondition_every: Count = 10
    largest_factor: Count = 1024


def _factor_shapes(weight: Any) -> list[tuple[int, ...]]:
    """A side with no factor has an empty one."""
    stack = Stack(weight)
    if stack.ndim < 2 or not weight.size:
        return [(0, 0)] * 2
    sides, largest = (stack.shape[0], math.prod(stack.shape[1:])), weight.hp.largest_factor
    return [(*stack.members, n, n) if n <= largest else (0, 0) for n in sides]


def factor(side: int) -> State:
    """Square `State` for one side of each member."""

    def start(weight: Any) -> Value:
        return np.zeros(_factor_shapes(weight)[side], np.promote_types(weight.dtype, "f4"))

    return State(start)


def stack_for(weight: Any, left: Value, right: Value) -> Stack:
    stack = Stack(weight)
    if any(x.size and x.shape[:-2] != stack.members for x in (left, right)):
        raise UnsupportedError(
            f"The factors of `{weight.name}` were started for other `member_axes` than it has now. "
            "Give them to `hp.group` before its first step."
        )
    return stack


def gathered(left: Value, right: Value, x: Value, kept: float) -> tuple[Value, Value]:
    """Moving averages of `x @ x.T` and of `x.T @ x`."""
    return (
        kept * left + (1 - kept) * (x @ x.mT) if left.size else left,
        kept * right + (1 - kept) * (x.mT @ x) if right.size else right,
    )


def between(left: Value, x: Value, right: Value) -> Value:
    x = left @ x if left.size else x
    return x @ right if right.size else x


def when_due(weight: Any, updates: Value, refresh: Callable[[], None]) -> None:
    only_if(updates % weight.hp.precondition_every == 0, refresh)


def traces(x: Value) -> Value:
    found: Value = np.trace(x.astype(float), 0, -2, -1)[..., None, None]
    return found


def with_unit_trace(x: Value) -> Value:
    """Zeros if it is not finite, so that the step's own check, and not LAPACK, reports that."""
    trace = traces(x)
    is_usable = np.isfinite(trace) & (trace > 0)
    scaled = np.where(is_usable & np.isfinite(x), x / np.where(is_usable, trace, 1), 0)
    return scaled.astype(x.dtype)


def grafted(direction: Value, onto: Value) -> Value:
    """Each matrix of `direction`, with the norm of that of `onto`."""
    scale = norms(onto) / np.maximum(norms(direction), 1e-30)
    scaled: Value = direction * scale.astype(direction.dtype)
    return scaled
