"""Gradient descent with momentum."""

from dlplugins import NonNegative, State, Value, Weights, fusible
from plugins_contrib.learning_rate import LearningRate
from plugins_contrib.weight_decay import WeightDecay


class Momentum(LearningRate, WeightDecay):
    """`velocity = momentum * velocity + gradient`, and the direction is `velocity`.

    With `nesterov`, the direction is `gradient + momentum * velocity`.
    """

    momentum: NonNegative = 0.9
    nesterov: bool = False

    class Weight(Weights.Weight):
        momentum_buffer = State()

    class Optimizer(Weights.Optimizer):
        hp: "Momentum"

        @fusible
        def delta(self) -> Value:
            gradient, momentum = super().delta(), self.hp.momentum
            velocity: Value = momentum * self.weight.momentum_buffer + gradient
            self.weight.momentum_buffer = velocity
            return gradient + momentum * velocity if self.hp.nesterov else velocity
