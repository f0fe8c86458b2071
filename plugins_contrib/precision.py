"""Products and frozen weights in fewer bits than float32."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dlplugins import (
    CompositionError,
    Cuda,
    Layer,
    Models,
    nn,
    with_bfloat16_factors,
    with_int8_factors,
)


class LowerPrecision(Models):
    """What `MixedPrecision` and `Quantized` share."""

    rounding_error = 0.05

    def adapt(self, model: nn.Model, new: Iterable[nn.Model] = ()) -> None:
        """Trains the `new` parts, and stores whatever is frozen in few bits."""
        super().adapt(model, new := list(new))
        for part in new:
            part.trainable = True
        for weight in model.weights().values():
            weight.store_frozen_as(weight.frozen_storage)

    def _require_support(self, name: str) -> None:
        if isinstance(self, Cuda):
            raise CompositionError(
                f"`{name}` has no code for a GPU. Leave out either it or `Cuda`."
            )
        if self.dtype != np.float32:
            raise CompositionError(f"`{name}` needs `dtype=np.float32`, and not {self.dtype}.")


class MixedPrecision(LowerPrecision):
    """Products and convolutions take bfloat16 factors, and sum in float32 (Kalamkar et al., 2019).

    Trained weights, `State` and the loss stay float32. Frozen matrices are stored in bfloat16.
    """

    def __init__(self) -> None:
        self._require_support("MixedPrecision")

    def apply(self, op: Any, *operands: object, **params: object) -> Layer:
        return super().apply(with_bfloat16_factors(op, operands), *operands, **params)

    class NDArrayWeight(Models.NDArrayWeight):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            if self.dtype == np.float32 and self.ndim >= 2 and self.size:
                self.store_frozen_as("bfloat16")


class Quantized(LowerPrecision):
    """Freezes each `Dense` and `Embedding`, and stores its weight as int8, with scales.

    A `Dense` rounds its input to int8 too, with a scale for each 32 values. `LoRA` trains on top.
    """

    def __init__(self) -> None:
        self._require_support("Quantized")

    def apply(self, op: Any, *operands: object, **params: object) -> Layer:
        return super().apply(with_int8_factors(op, operands), *operands, **params)

    class Dense(Models.Dense):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            self.weight.store_frozen_as("int8")
            self.weight.trainable = False
            if self.bias is not None:
                self.bias.trainable = False

    class Embedding(Models.Embedding):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            self.weight.store_frozen_as("int8 table")
            self.weight.trainable = False
