"""Factors on the learning rate that follow the count of updates. They multiply, so they combine."""

from typing import Any

import numpy as np

from dlplugins import Count, Fraction, Positive
from plugins_contrib.learning_rate import LearningRate


def _like(weight: Any, factor: Any) -> Any:
    """NumPy's functions give float64 factors, which must not widen a float32 delta."""
    return np.multiply(factor, 1.0).astype(weight.dtype)


class WarmUp(LearningRate):
    """`min(1, (update_step + 1) / warmup_steps)`."""

    warmup_steps: Count

    class Optimizer(LearningRate.Optimizer):
        hp: "WarmUp"

        def _rate(self) -> Any:
            return super()._rate() * _like(
                self.weight, np.minimum((self.hp.update_step + 1) / self.hp.warmup_steps, 1)
            )


class CosineDecay(LearningRate):
    """Half a cosine from 1 down to `cosine_floor` over `cosine_steps`, and then that floor."""

    cosine_steps: Count
    cosine_floor: Fraction = 0.0

    class Optimizer(LearningRate.Optimizer):
        hp: "CosineDecay"

        def _rate(self) -> Any:
            hp = self.hp
            height = (1 + np.cos(np.pi * np.minimum(hp.update_step / hp.cosine_steps, 1))) / 2
            return super()._rate() * _like(
                self.weight, hp.cosine_floor + (1 - hp.cosine_floor) * height
            )


class StepDecay(LearningRate):
    """`decay_factor ** (update_step // decay_steps)`."""

    decay_steps: Count
    decay_factor: Positive = 0.1

    class Optimizer(LearningRate.Optimizer):
        hp: "StepDecay"

        def _rate(self) -> Any:
            return super()._rate() * self.hp.decay_factor ** (
                self.hp.update_step // self.hp.decay_steps
            )
