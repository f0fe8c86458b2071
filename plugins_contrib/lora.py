"""Low-rank adaptation (Hu et al., 2022)."""

from typing import Any

import numpy as np

from dlplugins import Count, Models, Positive, nn


class LoRA(Models):
    """Freezes each `Dense`, and adds `x @ lora_down @ lora_up * lora_alpha / lora_rank` to it.

    `lora_up` starts at zero. Load the trained weights with `weights_only=True, strict=False`.
    """

    lora_rank: Count = 4
    lora_alpha: Positive = 4.0

    class Dense(Models.Dense):  # type: ignore[misc,valid-type]
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            self.trainable = False
            (inputs, outputs), rank = self.weight.shape, self.hp.lora_rank
            self.lora_down = self.hp.weight((inputs, rank), nn.init.lecun_uniform())
            self.lora_up = self.hp.weight((rank, outputs), nn.init.constant(0))

        def forward(self, x: Any) -> Any:
            base = super().forward(x)
            return (
                base
                + self.hp.NDArrayLayer(x).astype(base.dtype)
                @ self.lora_down
                @ self.lora_up
                * self._scale()
            )

        def merge(self) -> None:
            """Folds the adapter into `weight`, and zeroes it."""
            self.weight.data = (
                self.weight.data + self.lora_down.data @ self.lora_up.data * self._scale()
            )
            self.lora_up.data = np.zeros(self.lora_up.shape)
            self.lora_up.restart()

        def _scale(self) -> Any:
            return self.hp.lora_alpha / len(self.lora_up)
