"""The learning rate, which every optimizer here extends."""

from typing import Any

from dlplugins import NonNegative, Weights, fusible


class LearningRate(Weights):
    """`delta * learning_rate * learning_rate_scale`. The scale is for `hp.group` to override."""

    learning_rate: NonNegative
    learning_rate_scale: NonNegative = 1.0

    class Optimizer(Weights.Optimizer):
        hp: "LearningRate"
        stage = "rate"

        @fusible
        def delta(self) -> Any:
            return super().delta() * self._rate()

        def _rate(self) -> Any:
            """This update's rate. The schedules extend it, so that Langevin's noise can follow."""
            return self.hp.learning_rate * self.hp.learning_rate_scale
