"""Optimizers that divide by the size of past gradients."""

import numpy as np

from dlplugins import Fraction, NonNegative, State, Value, Weights, fusible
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
        def delta(self) -> Value:
            gradient = super().delta()
            total: Value = self.weight.squared_total + gradient * gradient
            self.weight.squared_total = total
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
        def delta(self) -> Value:
            gradient, weight, hp = super().delta(), self.weight, self.hp
            v = hp.beta2 * weight.second_moment + (1 - hp.beta2) * gradient * gradient
            scaled = gradient / (np.sqrt(v) + hp.epsilon)
            direction: Value = hp.momentum * weight.momentum_buffer + scaled
            weight.second_moment, weight.momentum_buffer = v, direction
            return direction
