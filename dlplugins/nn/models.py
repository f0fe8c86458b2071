"""The plugin that makes models. Any of them can be extended by a nested class of its name."""

from typing import Annotated, Any

import numpy as np

from dlplugins.core.hyperparameters import Satisfies
from dlplugins.nn import attending, parts, recurrent
from dlplugins.nn.init import Fans, Initialiser, fans_of
from dlplugins.ops.shapes import integers
from dlplugins.plugins.layers import DoubleLayers, FloatLayers, NDArrayLayers
from dlplugins.plugins.weights import NDArrayWeights


def _is_float_dtype(given: Any) -> bool:
    try:
        return given is not None and np.dtype(given) in (np.float32, np.float64)
    except TypeError:
        return False


class Models(NDArrayWeights, NDArrayLayers, FloatLayers, DoubleLayers):
    dtype: Annotated[Any, Satisfies("float32 or float64", _is_float_dtype, np.dtype)] = np.float32

    Dense, Conv1d, Conv2d = parts.Dense, parts.Conv1d, parts.Conv2d
    Embedding, Dropout = parts.Embedding, parts.Dropout
    BatchNorm, LayerNorm, GroupNorm = parts.BatchNorm, parts.LayerNorm, parts.GroupNorm
    RNN, GRU, LSTM = recurrent.RNN, recurrent.GRU, recurrent.LSTM
    MultiHeadAttention = attending.MultiHeadAttention
    TransformerBlock = attending.TransformerBlock

    def weight(self, shape: Any, initialiser: Initialiser, fans: Fans | None = None) -> Any:
        """A weight of `hp.dtype`, drawn from `hp`'s seed by one of `nn.init`, or one like them."""
        shape = integers(shape, "A shape")
        return self.NDArrayWeight(
            np.asarray(initialiser(self.rng, shape, fans or fans_of(shape)), self.dtype)
        )
