"""The learning rate, which every optimizer here extends."""

from dlplugins import NonNegative, Value, Weights, fusible


class LearningRate(Weights):
    """`delta * learning_rate * learning_rate_scale`. The scale is for `hp.group` to override."""

    learning_rate: NonNegative
    learning_rate_scale: NonNegative = 1.0

    class Optimizer(Weights.Optimizer):
        hp: "LearningRate"
        stage = "rate"

        @fusible
        def delta(self) -> Value:
            return super().delta() * self.scheduled_rate()

        def scheduled_rate(self) -> Value | float:
            """This update's rate. The schedules extend it, so that Langevin's noise can follow."""
            return self.hp.learning_rate * self.hp.learning_rate_scale
