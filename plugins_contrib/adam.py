"""Adam (Kingma and Ba, 2015) and its kin."""

import numpy as np

from dlplugins import Fraction, NonNegative, State, Value, Weights, fusible
from plugins_contrib.learning_rate import LearningRate
from plugins_contrib.weight_decay import DecoupledDecay, WeightDecay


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
        def delta(self) -> Value:
            gradient, weight = super().delta(), self.weight
            beta1, beta2 = self.hp.beta1, self.hp.beta2
            weight.adam_updates = t = weight.adam_updates + 1
            m: Value = beta1 * weight.first_moment + (1 - beta1) * gradient
            v: Value = beta2 * weight.second_moment + (1 - beta2) * gradient * gradient
            weight.first_moment, weight.second_moment = m, v
            # The corrections are gathered into scalars, which leaves one division for each element.
            root: float = (1 - beta2**t) ** 0.5
            correction: float = root / (1 - beta1**t)
            return m * correction / (np.sqrt(v) + self.hp.epsilon * root)


class AdamW(Adam, DecoupledDecay):  # type: ignore[misc]
    """Adam, whose direction then gains `weight_decay * weight` (Loshchilov and Hutter, 2019)."""

    weight_decay: NonNegative = 1e-2


class AdaMax(LearningRate, WeightDecay):
    """Adam with the infinity norm:

    m = beta1 * m + (1 - beta1) * g
    u = max(beta2 * u, abs(g) + epsilon)
    direction = m / (1 - beta1**t) / u
    """

    learning_rate: NonNegative = 2e-3
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    epsilon: NonNegative = 1e-8

    class Weight(Weights.Weight):
        adamax_updates = State(0)
        first_moment = State()
        infinity_norm = State()

    class Optimizer(Weights.Optimizer):
        hp: "AdaMax"

        @fusible
        def delta(self) -> Value:
            gradient, weight, hp = super().delta(), self.weight, self.hp
            weight.adamax_updates = t = weight.adamax_updates + 1
            m: Value = hp.beta1 * weight.first_moment + (1 - hp.beta1) * gradient
            u: Value = np.maximum(hp.beta2 * weight.infinity_norm, np.abs(gradient) + hp.epsilon)
            weight.first_moment, weight.infinity_norm = m, u
            correction: float = 1 / (1 - hp.beta1**t)
            return m * correction / u
