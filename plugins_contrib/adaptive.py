"""Optimizers that divide by the size of past gradients."""

from typing import Any

import numpy as np

from dlplugins import Fraction, NonNegative, State, Weights, fusible
from plugins_contrib.learning_rate import LearningRate
from plugins_contrib.weight_decay import WeightDecay


class Adagrad(LearningRate, WeightDecay):
    """`total += g**2`, and the direction is `g / (sqrt(total) + epsilon)`."""

    learning_rate: NonNegative = 1e-2
    epsilon: NonNegative = 1e-10

    class Weight(Weights.Weight):
        squared_total = State()

    class Optimizer(Weights.Optimizer):
        hp: "Adagrad"

        @fusible
        def delta(self) -> Any:
            gradient = super().delta()
            self.weight.squared_total = total = self.weight.squared_total + gradient * gradient
            return gradient / (np.sqrt(total) + self.hp.epsilon)


class RMSProp(LearningRate, WeightDecay):
    """`beta2` is PyTorch's `alpha`:

    v = beta2 * v + (1 - beta2) * g**2
    direction = momentum * direction + g / (sqrt(v) + epsilon)
    """

    learning_rate: NonNegative = 1e-2
    beta2: Fraction = 0.99
    epsilon: NonNegative = 1e-8
    momentum: NonNegative = 0.0

    class Weight(Weights.Weight):
        second_moment = State()
        momentum_buffer = State()

    class Optimizer(Weights.Optimizer):
        hp: "RMSProp"

        @fusible
        def delta(self) -> Any:
            gradient, weight, hp = super().delta(), self.weight, self.hp
            weight.second_moment = v = (
                hp.beta2 * weight.second_moment + (1 - hp.beta2) * gradient * gradient
            )
            weight.momentum_buffer = hp.momentum * weight.momentum_buffer + gradient / (
                np.sqrt(v) + hp.epsilon
            )
            return weight.momentum_buffer
