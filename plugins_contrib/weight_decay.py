"""The `weight_decay` that optimizers share."""

from typing import Any

import numpy as np

from dlplugins import NonNegative, Weights, fusible


class WeightDecay(Weights):
    """`gradient + weight_decay * weight`, before the optimizer sees it."""

    weight_decay: NonNegative = 0.0

    class Optimizer(Weights.Optimizer):
        hp: "WeightDecay"
        stage = "gradient"

        @fusible
        def delta(self) -> Any:
            decay = self.hp.weight_decay
            # With no decay, an infinite entry must not become 0 * inf.
            return super().delta() + decay * np.where(decay == 0, 0, self.weight.data)
