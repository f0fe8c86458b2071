"""Larger batches than memory holds."""

from typing import Any

import numpy as np

from dlplugins import Count, State, Weights, fusible, only_if


class GradientAccumulation(Weights):
    """Updates a weight once for each `accumulation_steps` gradients that it gets, by their mean.

    List it after `ClipByGlobalNorm` to clip that mean, and after `WeightAverage` to average once
    for each update. `hp.step` counts every batch.
    """

    accumulation_steps: Count

    class Weight(Weights.Weight):
        accumulated = State()
        accumulations = State(0)

        @fusible
        def backward(self, delta: Any) -> None:
            update = super().backward
            only_if(self.accumulations == 0, lambda: update(delta))

    @fusible
    def update(self, deltas: Any) -> None:
        means = {}
        for weight, delta in deltas.items():
            total, count = weight.accumulated + delta, weight.accumulations + 1
            is_due = count >= self.accumulation_steps
            weight.accumulated, weight.accumulations = (
                np.where(is_due, 0, total),
                count * (1 - is_due),
            )
            means[weight] = np.where(is_due, total / count, 0)
        super().update(means)
