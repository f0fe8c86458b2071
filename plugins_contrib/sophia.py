"""Sophia (Liu et al., 2023), with Hutchinson's estimate of the Hessian's diagonal."""

from functools import reduce
from typing import Any

import numpy as np

from dlplugins import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    State,
    Value,
    Weights,
    fusible,
    only_if,
)
from plugins_contrib.learning_rate import LearningRate
from plugins_contrib.weight_decay import DecoupledDecay
from plugins_contrib.whole_batches import refuse_accumulation


class Sophia(LearningRate, DecoupledDecay):
    """`h` is estimated at the first step, and then once in `hessian_every`, with random signs `u`:

    h = sophia_beta2 * h + (1 - sophia_beta2) * u * (hessian @ u)
    m = sophia_beta1 * m + (1 - sophia_beta1) * g
    direction = clip(m / max(sophia_gamma * h, sophia_epsilon), -1, 1)

    It takes the place of an optimizer listed before it, except in groups that are `without` it.
    """

    learning_rate: NonNegative = 1e-3
    sophia_beta1: Fraction = 0.96
    sophia_beta2: Fraction = 0.99
    sophia_gamma: Positive = 0.01
    sophia_epsilon: Positive = 1e-12
    hessian_every: Count = 10

    @fusible
    def deltas(self, loss: object, weights: Any) -> tuple[object, dict[Any, Value]]:
        refuse_accumulation(self, Sophia, "needs the Hessian of the loss")
        value, deltas = super().deltas(loss, weights)
        own = [weight for weight in deltas if weight.hp is self and not weight.is_without(Sophia)]

        def estimate() -> None:
            signs = {w: (2 * self.random.bernoulli(w.shape) - 1).astype(w.dtype) for w in own}
            for weight, product in self.hessian_product(loss, signs).items():
                old, kept = weight.hessian_diagonal, self.sophia_beta2
                # A loss may have a slope where it has no curvature, as `abs(x) ** 1.5` has at 0.
                observed = np.where(np.isfinite(product), signs[weight] * product, old)
                weight.hessian_diagonal = kept * old + (1 - kept) * observed
                weight.hessian_due_in = self.hessian_every

        # Each weight counts for itself, so that networks which take turns all get estimates.
        if own:
            only_if(reduce(np.minimum, [weight.hessian_due_in for weight in own]) <= 0, estimate)
        for weight in own:
            weight.hessian_due_in -= 1
        return value, deltas

    class Weight(Weights.Weight):
        sophia_moment, hessian_diagonal = State(), State()
        hessian_due_in = State(0)

    class Optimizer(Weights.Optimizer):
        hp: "Sophia"

        @fusible
        def delta(self) -> Value:
            gradient, weight, hp = self.stage_input(), self.weight, self.hp
            m: Value = hp.sophia_beta1 * weight.sophia_moment + (1 - hp.sophia_beta1) * gradient
            weight.sophia_moment = m
            curvature: Value = hp.sophia_gamma * weight.hessian_diagonal.astype(m.dtype)
            return np.clip(m / np.maximum(curvature, hp.sophia_epsilon), -1, 1)
