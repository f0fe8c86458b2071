"""Sharpness-aware minimisation (Foret et al., 2021)."""

from typing import Any

import numpy as np

from dlplugins import NonNegative, Value, Weights, fusible


class SharpnessAware(Weights):
    """Takes the gradient a second time, at `weight + sharpness_radius * g / norm(g)`."""

    sharpness_radius: NonNegative = 0.05

    @fusible
    def deltas(self, loss: object, weights: Any) -> tuple[object, dict[Any, Value]]:
        value, first = super().deltas(loss, weights)
        norm = np.sqrt(sum(np.sum(np.square(delta.astype(float))) for delta in first.values()))
        scale = np.where(np.isfinite(norm), self.sharpness_radius / (norm + 1e-12), 0)
        originals = {weight: weight.data for weight in first}
        for weight, delta in first.items():
            # A NaN is left for the step's own check, which can name its source.
            ascent = np.where(scale > 0, scale.astype(delta.dtype) * delta, 0)
            weight.data = originals[weight] + ascent
        _, second = super().deltas(loss, weights)
        for weight, data in originals.items():
            weight.data = data
        return value, second
