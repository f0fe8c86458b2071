"""Limited-memory BFGS (Liu and Nocedal, 1989), for full-batch training."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dlplugins import Count, NonNegative, State, UnsupportedError, Value, Weights, fusible
from plugins_contrib.learning_rate import LearningRate
from plugins_contrib.line_search import Trial, strong_wolfe
from plugins_contrib.penalties import L1, L2
from plugins_contrib.weight_decay import WeightDecay
from plugins_contrib.whole_batches import refuse_accumulation


class LBFGS(LearningRate, WeightDecay):
    """Each `train` is one iteration. `h` is the inverse Hessian that the last `lbfgs_history` steps
    `s`, and their changes of gradient `y`, imply:

    h = (1 - s @ y.T / (y . s)) @ h @ (1 - y @ s.T / (y . s)) + s @ s.T / (y . s), oldest first
    direction = t * h @ g, with t meeting the strong Wolfe conditions

    The search takes up to `lbfgs_evaluations` more passes, and steers them from Python. It minimises
    the loss plus `weight_decay / 2 * sum(weight**2)`, and refuses `L1` and `L2`, which it could not
    see. The step that it finds is the delta, so clipping limits that, and `learning_rate` scales it.
    Each `y` is measured within one batch. A search ends early once it could gain only `lbfgs_tolerance`.
    """

    learning_rate: NonNegative = 1.0
    lbfgs_history: Count = 20
    lbfgs_evaluations: Count = 25
    lbfgs_tolerance: NonNegative = 1e-9

    def deltas(self, loss: object, weights: Any) -> tuple[object, dict[Any, Value]]:
        refuse_accumulation(self, LBFGS, "evaluates the loss along a line")
        passes = super().deltas
        value, deltas = passes(loss, weights)
        own = [weight for weight in deltas if weight.hp is self and not weight.is_without(LBFGS)]
        if not own:
            return value, deltas
        _refuse_penalties(own)
        origins = {weight: weight.data for weight in own}
        origin = _joined(origins)
        decays = _joined({w: np.full(w.shape, w.searched_decay()) for w in own})

        def measured(step: float, value: object, found: Mapping[Any, Value]) -> Trial:
            point = np.where(decays == 0, 0, origin + step * direction)
            gradient = _joined({weight: found[weight] for weight in own}) + decays * point
            total = _total(value) + _dot(decays, np.square(point)) / 2
            is_finite = math.isfinite(total) and np.isfinite(gradient).all()
            return Trial(
                step, total if is_finite else math.inf, _dot(gradient, direction), gradient
            )

        def attempt(step: float) -> Trial:
            for weight, data in _parted(origin + step * direction, own).items():
                weight.data = data
            try:
                return measured(step, *passes(loss, weights))
            except np.linalg.LinAlgError:  # As when a covariance is pushed too far.
                return Trial(step, math.inf, math.nan, None)

        direction: Value = np.zeros_like(origin)
        start = measured(0.0, value, deltas)
        if start.value == math.inf:  # The step's own check can name the source.
            return value, deltas
        direction, first = _direction(own, start.gradient)
        best = start = start._replace(slope=_dot(start.gradient, direction))
        if start.slope < 0:
            rounding = abs(start.value) * min(float(np.finfo(w.dtype).eps) for w in own)
            resolution = max(rounding, self.lbfgs_tolerance)
            best = strong_wolfe(attempt, start, first, self.lbfgs_evaluations, resolution)
        for weight, data in origins.items():
            weight.data = data
        _remember(own, best.step * direction, best.gradient - start.gradient)
        return value, deltas | _parted(-best.step * direction, own)

    class Weight(Weights.Weight):
        hp: "LBFGS"
        lbfgs_pairs = State(0.0)

        def searched_decay(self) -> float:
            return self.group_settings.get("weight_decay", self.hp.weight_decay) or 0.0

        def restart(self) -> None:
            super().restart()
            self.lbfgs_pairs = 0.0

    class Optimizer(WeightDecay.Optimizer):
        @fusible
        def delta(self) -> Value:
            return self.stage_input()

        def decay_rate(self) -> float:
            return 0.0


def _refuse_penalties(weights: list[Any]) -> None:
    for penalty in (L1, L2):
        if not all(weight.is_without(penalty) for weight in weights):
            raise UnsupportedError(
                f"LBFGS searches on the value of the loss, which {penalty.__name__} does not "
                "change. Add the penalty to the loss, or use `weight_decay`."
            )


def _total(value: Any) -> float:
    """What a step minimises: the sum of every element of every part."""
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_total, value.values() if isinstance(value, Mapping) else value))
    return 0.0 if value is None else float(np.sum(value, dtype=float))


def _dot(a: Value, b: Value) -> float:
    """Without BLAS, whose threads would compete with those of the native passes."""
    return float(np.einsum("i,i", a, b))


def _joined(parts: Mapping[Any, Value]) -> Value:
    return np.concatenate([np.ravel(part) for part in parts.values()], dtype=float)


def _parted(whole: Value, weights: list[Any]) -> dict[Any, Value]:
    parts = np.split(whole, np.cumsum([weight.size for weight in weights])[:-1])
    return {weight: x.reshape(weight.shape) for weight, x in zip(weights, parts, strict=True)}


def _pairs(weight: Any) -> Value:
    """Its part of each `s` and `y`, newest first. Those that it has not had are zeros."""
    pairs, count = weight.lbfgs_pairs, weight.hp.lbfgs_history
    if np.ndim(pairs) and len(pairs) == count:
        return np.asarray(pairs)
    resized = np.zeros((count, 2, weight.size), np.promote_types(weight.dtype, "f4"))
    if np.ndim(pairs):
        resized[: len(pairs)] = pairs[:count]
    return resized


def _direction(weights: list[Any], gradient: Value) -> tuple[Value, float]:
    """`-h @ gradient`, by the two-loop recursion, and the step to try first."""
    history = np.concatenate(list(map(_pairs, weights)), axis=2, dtype=float)
    pairs = [(s, y, curvature) for s, y in history if (curvature := _dot(s, y)) > 0]
    if not pairs:
        return -gradient, 1 / max(1, float(np.sum(np.abs(gradient))))
    direction, shares = -gradient, []
    for s, y, curvature in pairs:
        shares.append(_dot(s, direction) / curvature)
        direction -= shares[-1] * y
    _, y, curvature = pairs[0]
    direction *= curvature / _dot(y, y)
    for (s, y, curvature), share in zip(pairs[::-1], shares[::-1], strict=True):
        direction += (share - _dot(y, direction) / curvature) * s
    return direction, 1.0


def _remember(weights: list[Any], s: Value, y: Value) -> None:
    """After a search that found nothing, it starts again from the gradient."""
    steps, changes = _parted(s, weights), _parted(y, weights)
    has_moved, is_curved = s.any(), _dot(s, y) > 0
    for weight in weights:
        pairs = _pairs(weight)
        if not has_moved:
            weight.lbfgs_pairs = np.zeros_like(pairs)
        elif is_curved:
            newest = np.stack([steps[weight], changes[weight]]).reshape(1, 2, -1)
            weight.lbfgs_pairs = np.concatenate([newest, pairs[:-1]], dtype=pairs.dtype)
