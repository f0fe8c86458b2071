"""Adam (Kingma and Ba, 2015)."""

from typing import Any

import numpy as np

from dlplugins import Fraction, NonNegative, State, Weights, fusible
from plugins_contrib.learning_rate import LearningRate
from plugins_contrib.weight_decay import WeightDecay


class Adam(LearningRate, WeightDecay):
    """At a weight's `t`-th update, with gradient `g`:

    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2
    direction = (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + epsilon)
    """

    learning_rate: NonNegative = 1e-3
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    epsilon: NonNegative = 1e-8

    class Weight(Weights.Weight):
        adam_updates = State(0)
        first_moment = State()
        second_moment = State()

    class Optimizer(Weights.Optimizer):
        hp: "Adam"

        @fusible
        def delta(self) -> Any:
            gradient, weight = super().delta(), self.weight
            beta1, beta2 = self.hp.beta1, self.hp.beta2
            weight.adam_updates = t = weight.adam_updates + 1
            weight.first_moment = m = beta1 * weight.first_moment + (1 - beta1) * gradient
            weight.second_moment = v = (
                beta2 * weight.second_moment + (1 - beta2) * gradient * gradient
            )
            # The corrections are gathered into scalars, which leaves one division for each element.
            root = (1 - beta2**t) ** 0.5
            return m * (root / (1 - beta1**t)) / (np.sqrt(v) + self.hp.epsilon * root)
