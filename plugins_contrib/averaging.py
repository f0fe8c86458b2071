"""Evaluating with a moving average of the weights."""

from contextlib import AbstractContextManager
from typing import Any

from dlplugins import Fraction, State, Trainers, Weights, fusible, nn


class WeightAverage(Trainers):
    """`average += (1 - average_decay) * (weight - average)` after each update, with Adam's correction
    for its start. A trainer evaluates and predicts with the averages. Loading with `weights_only`
    starts them again; after assigning a weight yourself, call its `restart()`.
    """

    average_decay: Fraction = 0.999

    class Weight(Weights.Weight):
        hp: "WeightAverage"
        average = State(lambda weight: weight.data)
        averaged_share = State(0.0)

        @fusible
        def backward(self, delta: Any) -> None:
            super().backward(delta)
            fresh = 1 - self.hp.average_decay
            self.averaged_share = share = self.averaged_share + fresh * (1 - self.averaged_share)
            self.average = self.average + (fresh / share) * (self.data - self.average)

        def restart(self) -> None:
            super().restart()
            self.averaged_share = 0.0

    class Trainer(Trainers.Trainer):
        hp: "WeightAverage"

        def evaluate(self, data: Any) -> dict[str, float]:
            with self.hp.averaged(self.model):
                return super().evaluate(data)

        def predict(self, *inputs: Any, **options: Any) -> Any:
            with self.hp.averaged(self.model):
                return super().predict(*inputs, **options)

    def averaged(self, model: nn.Model) -> AbstractContextManager[None]:
        """Within the block, and in this thread alone, the model's weights are their averages."""
        own = (weight for weight in model.weights().values() if weight.hp is self)
        return self.replaced((weight, weight.average) for weight in own if weight.averaged_share)
