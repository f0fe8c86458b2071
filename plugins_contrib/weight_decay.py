"""The `weight_decay` that optimizers share."""

import numpy as np

from dlplugins import NonNegative, Value, Weights, fusible


class WeightDecay(Weights):
    """`gradient + weight_decay * weight`, after any clipping and just before the optimizer."""

    weight_decay: NonNegative = 0.0

    class Optimizer(Weights.Optimizer):
        hp: "WeightDecay"

        @fusible
        def delta(self) -> Value:
            gradient = super().delta()
            return gradient if self.is_decay_decoupled() else gradient + self.decay()

        def is_decay_decoupled(self) -> bool:
            return False

        def decay_rate(self) -> float:
            """Under Muon, `weight_decay` may be None, which leaves each optimizer its default."""
            defaults = (vars(plugin).get("weight_decay") for plugin in self.hp.plugins)
            return next(rate for rate in (self.hp.weight_decay, *defaults) if rate is not None)

        def decay(self) -> Value:
            rate = self.decay_rate()
            # With no decay, an infinite entry must not become 0 * inf.
            return rate * np.where(rate == 0, 0, self.weight.data)


class DecoupledDecay(WeightDecay):
    """`direction + weight_decay * weight`, so that the optimizer's scaling does not weaken it."""

    class Optimizer(WeightDecay.Optimizer):
        hp: "DecoupledDecay"
        stage = "decay"

        @fusible
        def delta(self) -> Value:
            return super().delta() + self.decay()

        def is_decay_decoupled(self) -> bool:
            return True
