"""Schedule-free AdamW (Defazio et al., 2024), which averages its iterates in place of a schedule."""

from typing import Any

import numpy as np

from dlplugins import Fraction, Models, NonNegative, State, Value, Weights, fusible
from plugins_contrib.adam import AdamW
from plugins_contrib.learning_rate import LearningRate


class ScheduleFree(AdamW):
    """The weight is always the average `x`, so predictions, checkpoints and exports need no switch:

    y = schedule_free_beta * x + (1 - schedule_free_beta) * z
    z = z - (AdamW's step, with the gradient and the decay taken at y)
    x = x + (z - x) * highest_rate**2 / (the sum of highest_rate**2 so far)

    `train` returns the loss at `y`. In a context with a `BatchNorm`, one more forward pass gathers the
    statistics at `x`. It averages the steps of any optimizer listed after it, such as `Muon`, and
    is schedule-free SGD in a group that is `without=[Adam]`.
    """

    learning_rate: NonNegative = 2.5e-3
    beta1: Fraction = 0.0
    weight_decay: NonNegative = 0.0
    schedule_free_beta: Fraction = 0.9
    _has_batch_norm = False

    @fusible
    def deltas(self, loss: object, weights: Any) -> tuple[object, dict[Any, Value]]:
        if self._has_batch_norm:
            super().deltas(loss, [])  # Statistics come from a step's first pass.
        own = [w for w in weights if w.hp is self and not w.is_without(ScheduleFree)]
        averages = {weight: weight.data for weight in own}
        for weight in own:
            weight.data = weight.gradient_point()
        found = super().deltas(loss, weights)
        for weight, average in averages.items():
            # Before its first update `y` is `x`, which DataParallel may just have made alike.
            weight.data = np.where(weight.squared_rates > 0, average, weight.data)
        return found

    class BatchNorm(Models.BatchNorm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            vars(self.hp)["_has_batch_norm"] = True

    class Weight(Weights.Weight):
        hp: "ScheduleFree"
        iterate_offset = State()
        """`z - x`, so that assigning the weight moves both."""
        highest_rate, squared_rates = State(np.float64(0)), State(np.float64(0))

        def gradient_point(self) -> Value:
            beta = self.group_settings.get("schedule_free_beta", self.hp.schedule_free_beta)
            point: Value = self.data + (1 - beta) * self.iterate_offset
            return point

        def restart(self) -> None:
            super().restart()
            self.iterate_offset = np.zeros_like(self.iterate_offset)
            self.highest_rate = self.squared_rates = np.float64(0)

    class Optimizer(LearningRate.Optimizer):
        hp: "ScheduleFree"
        stage = "step"

        @fusible
        def delta(self) -> Value:
            weight, average = self.weight, self.weight.data
            weight.data = weight.gradient_point()
            offset: Value = weight.iterate_offset - super().delta()
            weight.data = average
            weight.highest_rate = rate = np.maximum(weight.highest_rate, self.scheduled_rate())
            weight.squared_rates = total = weight.squared_rates + rate * rate
            move: Value = offset * (rate * rate / np.where(total > 0, total, 1)).astype(
                offset.dtype
            )
            weight.iterate_offset = offset - move
            return -move
