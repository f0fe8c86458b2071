"""Lion (Chen et al., 2023)."""

import numpy as np

from dlplugins import Fraction, NonNegative, State, Value, Weights, fusible
from plugins_contrib.learning_rate import LearningRate
from plugins_contrib.weight_decay import DecoupledDecay


class Lion(LearningRate, DecoupledDecay):
    """The direction is `sign(beta1 * m + (1 - beta1) * g)`; then `m = beta2 * m + (1 - beta2) * g`."""

    learning_rate: NonNegative = 1e-4
    beta1: Fraction = 0.9
    beta2: Fraction = 0.99

    class Weight(Weights.Weight):
        first_moment = State()

    class Optimizer(Weights.Optimizer):
        hp: "Lion"

        @fusible
        def delta(self) -> Value:
            gradient, hp = super().delta(), self.hp
            m: Value = self.weight.first_moment
            self.weight.first_moment = hp.beta2 * m + (1 - hp.beta2) * gradient
            return np.sign(hp.beta1 * m + (1 - hp.beta1) * gradient)
