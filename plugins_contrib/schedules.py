"""Factors on the learning rate that follow the count of updates. They multiply, so they combine."""

import numpy as np

from dlplugins import Count, Fraction, Positive, Value, Weight
from plugins_contrib.learning_rate import LearningRate


def _like(weight: Weight, factor: Value) -> Value:
    """NumPy's functions give float64 factors, which must not widen a float32 delta."""
    return np.multiply(factor, 1.0).astype(weight.dtype)


class WarmUp(LearningRate):
    """`min(1, (update_step + 1) / warmup_steps)`."""

    warmup_steps: Count

    class Optimizer(LearningRate.Optimizer):
        hp: "WarmUp"

        def scheduled_rate(self) -> Value | float:
            rate, hp = super().scheduled_rate(), self.hp
            return rate * _like(self.weight, np.minimum((hp.update_step + 1) / hp.warmup_steps, 1))


class CosineDecay(LearningRate):
    """Half a cosine from 1 down to `cosine_floor` over `cosine_steps`, and then that floor."""

    cosine_steps: Count
    cosine_floor: Fraction = 0.0

    class Optimizer(LearningRate.Optimizer):
        hp: "CosineDecay"

        def scheduled_rate(self) -> Value | float:
            hp = self.hp
            height = (1 + np.cos(np.pi * np.minimum(hp.update_step / hp.cosine_steps, 1))) / 2
            rate = super().scheduled_rate()
            return rate * _like(self.weight, hp.cosine_floor + (1 - hp.cosine_floor) * height)


class StepDecay(LearningRate):
    """`decay_factor ** (update_step // decay_steps)`."""

    decay_steps: Count
    decay_factor: Positive = 0.1

    class Optimizer(LearningRate.Optimizer):
        hp: "StepDecay"

        def scheduled_rate(self) -> Value | float:
            decays: int = self.hp.update_step // self.hp.decay_steps
            return super().scheduled_rate() * self.hp.decay_factor**decays
