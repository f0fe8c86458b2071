"""The `weight_decay` that optimizers share."""

from typing import Any

from dlplugins import NonNegative, Weights, fusible


class WeightDecay(Weights):
    """`gradient + weight_decay * weight`, before the optimizer sees it."""

    weight_decay: NonNegative = 0.0

    class Optimizer(Weights.Optimizer):
        hp: "WeightDecay"
        stage = "gradient"

        @fusible
        def delta(self) -> Any:
            return super().delta() + self.hp.weight_decay * self.weight.data
