"""The `weight_decay` that optimizers share."""

from typing import ClassVar

import numpy as np

from dlplugins import NonNegative, Value, Weight, Weights, fusible


def _decay(hp: "WeightDecay", weight: Weight) -> Value:
    # With no decay, an infinite entry must not become 0 * inf.
    return hp.weight_decay * np.where(hp.weight_decay == 0, 0, weight.data)


class WeightDecay(Weights):
    """`gradient + weight_decay * weight`, after any clipping and just before the optimizer."""

    weight_decay: NonNegative = 0.0
    decay_is_decoupled: ClassVar[bool] = False

    class Optimizer(Weights.Optimizer):
        hp: "WeightDecay"

        @fusible
        def delta(self) -> Value:
            gradient, hp = super().delta(), self.hp
            return gradient if hp.decay_is_decoupled else gradient + _decay(hp, self.weight)


class DecoupledDecay(WeightDecay):
    """`direction + weight_decay * weight`, so that the optimizer's scaling does not weaken it."""

    decay_is_decoupled = True

    class Optimizer(Weights.Optimizer):
        hp: "DecoupledDecay"
        stage = "decay"

        @fusible
        def delta(self) -> Value:
            return super().delta() + _decay(self.hp, self.weight)
