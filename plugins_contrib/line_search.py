"""A search for a step that meets the strong Wolfe conditions (Nocedal and Wright, section 3.5)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

DECREASE, CURVATURE = 1e-4, 0.9


class Trial(NamedTuple):
    step: float
    value: float
    """Infinite where the function has no value, or no slope."""
    slope: float
    gradient: Any


def _between(a: Trial, b: Trial, low: float, high: float) -> float:
    """The minimum of the cubic through both, kept within the bounds; or else their middle."""
    if math.isfinite(a.value + b.value) and a.step != b.step:
        bend = a.slope + b.slope - 3 * (a.value - b.value) / (a.step - b.step)
        if (square := bend * bend - a.slope * b.slope) >= 0:
            root = math.copysign(math.sqrt(square), b.step - a.step)
            if divisor := b.slope - a.slope + 2 * root:
                step = b.step - (b.step - a.step) * (b.slope + root - bend) / divisor
                if math.isfinite(step):
                    return min(max(step, low), high)
    return (low + high) / 2


def strong_wolfe(
    attempt: Callable[[float], Trial], start: Trial, step: float, most: int, resolution: float
) -> Trial:
    """If `most` attempts find none, the best that lowers the value enough, which may be `start`.

    It also stops once all that is left to gain is `resolution`.
    """
    best, beyond = start, None
    for _ in range(most):
        trial, last = attempt(step), best
        if trial.value > start.value + DECREASE * step * start.slope or trial.value >= best.value:
            beyond = trial
        elif abs(trial.slope) <= -CURVATURE * start.slope:
            return trial
        else:
            if trial.slope * (1 if beyond is None else beyond.step - best.step) >= 0:
                beyond = best
            best = trial
        if beyond is None:
            step = _between(last, best, step + 0.01 * (step - last.step), 10 * step)
        else:
            low, high = sorted((best.step, beyond.step))
            step = _between(best, beyond, low + 0.1 * (high - low), high - 0.1 * (high - low))
            if (high - low) * -start.slope <= resolution:
                break
    return best
