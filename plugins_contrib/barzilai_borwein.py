"""The step size of Barzilai and Borwein (1988), for full-batch training."""

import numpy as np

from dlplugins import NonNegative, State, Value, Weights, fusible
from plugins_contrib.learning_rate import LearningRate


class BarzilaiBorwein(LearningRate):
    """With `s` and `y` the changes in a weight and in its gradient, its rate is `(s . y) / (y . y)`.

    `learning_rate` serves for the first step, and wherever the curvature `s . y` is not positive.
    """

    learning_rate: NonNegative = 1e-3

    class Weight(Weights.Weight):
        last_data = State(lambda weight: weight.data)
        last_gradient = State()

        def restart(self) -> None:
            super().restart()
            self.last_data = self.data

    class Optimizer(Weights.Optimizer):
        hp: "BarzilaiBorwein"

        @fusible
        def delta(self) -> Value:
            gradient, weight, data = super().delta(), self.weight, self.weight.data
            s, y = data - weight.last_data, gradient - weight.last_gradient
            weight.last_data, weight.last_gradient = data, gradient
            curvature, scale = np.sum(s * y), np.sum(y * y) * self.hp.learning_rate
            usable = (curvature > 0) & (scale > 0)
            return gradient * (np.where(usable, curvature, 1) / np.where(usable, scale, 1))
