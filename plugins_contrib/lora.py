"""Low-rank adaptation (Hu et al., 2022)."""

from typing import Any

import numpy as np

from dlplugins import Count, Defining, Layer, Models, Positive, UnsupportedError, Weight, nn

_PROBE_ROWS = 4
_ROUNDING = 1e-4


class LoRA(Models):
    """Freezes each `Dense`, and adds `x @ lora_down @ lora_up * lora_alpha / lora_rank` to it.

    `lora_up` starts at zero. Load the trained weights with `weights_only=True, strict=False`.
    A `Dense`'s `merge()` folds its adapter into its weight, unless something else uses that weight.
    """

    lora_rank: Count = 4
    lora_alpha: Defining[Positive] = 4.0

    class Dense(Models.Dense):
        hp: "LoRA"
        adapter_factors = ("lora_down", "lora_up")

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            self.trainable = False
            (inputs, outputs), rank = self.weight.shape, self.hp.lora_rank
            self.lora_down = self.hp.weight((inputs, rank), nn.init.lecun_uniform())
            self.lora_up = self.hp.weight((rank, outputs), nn.init.constant(0))

        def forward(self, x: Any) -> Layer:
            base = super().forward(x)
            adapted = self.hp.NDArrayLayer(x).astype(base.dtype) @ self.lora_down @ self.lora_up
            return base + adapted * self._scale()

        def merge(self) -> None:
            """Folds the adapter into `weight`, and zeroes it. Refuses if any output would change.

            Averages of its weights start again, from the merged values.
            """
            change = self.lora_down.data @ self.lora_up.data * self._scale()
            zeros = np.zeros(self.lora_up.shape)
            merged = {self.weight: self.weight.data + change, self.lora_up: zeros}
            if change.any():
                self._require_same_outputs(merged)
            for weight, data in merged.items():
                weight.data = data
            for weight in self.weights().values():
                weight.restart()

        def _require_same_outputs(self, merged: dict[Weight, np.ndarray]) -> None:
            refusal = f"Cannot merge the adapter into `{self.weight.name}`"
            if use := self.other_user("weight"):
                raise UnsupportedError(
                    f"{refusal}: `{use}` uses that weight without the adapter, and would change "
                    "too. Leave it unmerged, or give that use a weight of its own."
                )
            probe = np.random.default_rng(0).normal(size=(_PROBE_ROWS, len(self.weight)))
            before = self(probe).predict()
            with self.hp.replaced(merged):
                after = self(probe).predict()
            if not np.max(abs(after - before)) <= _ROUNDING * np.max(abs(before)):
                raise UnsupportedError(
                    f"{refusal}: its output would change, since it is not `x @ weight + bias` "
                    "with finite weights. Another plugin may extend `Dense`. Leave it unmerged."
                )

        def _scale(self) -> float:
            return self.hp.lora_alpha / len(self.lora_up)
