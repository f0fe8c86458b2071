"""Limits on the size of gradients."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dlplugins import Positive, Value, Weights, fusible


class ClipByValue(Weights):
    """`clip(gradient, -clip_value, clip_value)`."""

    clip_value: Positive

    class Optimizer(Weights.Optimizer):
        hp: "ClipByValue"
        stage = "gradient"

        @fusible
        def delta(self) -> Value:
            return np.clip(super().delta(), -self.hp.clip_value, self.hp.clip_value)


class ClipByGlobalNorm(Weights):
    """Scales a step's gradients by `min(1, clip_norm / (norm + 1e-6))`, with `norm` over them all."""

    clip_norm: Positive = 1.0

    @fusible
    def update(self, deltas: Mapping[Any, Value]) -> None:
        # In float64, since the gradients that most need clipping would overflow when squared.
        norm = np.sqrt(sum(np.sum(np.square(delta.astype(float))) for delta in deltas.values()))
        scale = np.minimum(self.clip_norm / (norm + 1e-6), 1)
        super().update({weight: d * scale.astype(d.dtype) for weight, d in deltas.items()})
