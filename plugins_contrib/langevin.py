"""Stochastic gradient Langevin dynamics (Welling and Teh, 2011)."""

from dlplugins import NonNegative, Value, fusible
from plugins_contrib.learning_rate import LearningRate


class Langevin(LearningRate):
    """Adds normal noise of variance `2 * rate * temperature` to each step.

    At a small rate, the weights then sample from `exp(-loss / temperature)`.
    """

    temperature: NonNegative = 1.0

    class Optimizer(LearningRate.Optimizer):
        hp: "Langevin"
        stage = "step"

        @fusible
        def delta(self) -> Value:
            hp, weight = self.hp, self.weight
            spread = (2 * self.scheduled_rate() * hp.temperature) ** 0.5
            return super().delta() + spread * hp.random.normal(weight.shape, dtype=weight.dtype)
