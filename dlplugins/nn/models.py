"""The plugin that makes models. Any of them can be extended by a nested class of its name."""

from collections.abc import Iterable
from typing import Annotated, Any, TypeAlias

import numpy as np

from dlplugins.core.hyperparameters import Satisfies
from dlplugins.graph.spec import COMPLEX64
from dlplugins.nn import attending, convolutional, parts, recurrent
from dlplugins.nn.init import Fans, Initialiser, fans_of
from dlplugins.nn.model import Model
from dlplugins.ops.shapes import integers
from dlplugins.plugins.differentiable import Ints
from dlplugins.plugins.layers import DoubleLayers, FloatLayers, NDArrayLayers
from dlplugins.plugins.weights import NDArrayWeights, Weight


def _is_float_dtype(given: Any) -> bool:
    try:
        return given is not None and np.dtype(given) in (np.float32, np.float64)
    except TypeError:
        return False


class Models(NDArrayWeights, NDArrayLayers, FloatLayers, DoubleLayers):
    dtype: Annotated[Any, Satisfies("float32 or float64", _is_float_dtype, np.dtype)] = np.float32
    rounding_error = 1e-4
    """How far two ways to compute one `Dense` may differ, as a share of its largest output."""

    Dense: TypeAlias = parts.Dense
    Conv1d: TypeAlias = convolutional.Conv1d
    Conv2d: TypeAlias = convolutional.Conv2d
    Conv3d: TypeAlias = convolutional.Conv3d
    ConvTranspose1d: TypeAlias = convolutional.ConvTranspose1d
    ConvTranspose2d: TypeAlias = convolutional.ConvTranspose2d
    Embedding: TypeAlias = parts.Embedding
    Dropout: TypeAlias = parts.Dropout
    PReLU: TypeAlias = parts.PReLU
    BatchNorm: TypeAlias = parts.BatchNorm
    InstanceNorm: TypeAlias = parts.InstanceNorm
    LayerNorm: TypeAlias = parts.LayerNorm
    RMSNorm: TypeAlias = parts.RMSNorm
    GroupNorm: TypeAlias = parts.GroupNorm
    RNN: TypeAlias = recurrent.RNN
    GRU: TypeAlias = recurrent.GRU
    LSTM: TypeAlias = recurrent.LSTM
    MultiHeadAttention: TypeAlias = attending.MultiHeadAttention
    TransformerBlock: TypeAlias = attending.TransformerBlock

    def weight(self, shape: Ints, initialiser: Initialiser, fans: Fans | None = None) -> Weight:
        """A weight of `hp.dtype`, drawn from `hp`'s seed by one of `nn.init`, or one like them."""
        shape = integers(shape, "A shape")
        drawn = initialiser(self.rng, shape, fans or fans_of(shape))
        dtype = np.promote_types(self.dtype, COMPLEX64) if np.iscomplexobj(drawn) else self.dtype
        return self.NDArrayWeight(np.asarray(drawn, dtype))

    def adapt(self, model: Model, new: Iterable[Model] = ()) -> None:
        """Lets plugins such as `LoRA` prepare a trained model for more training. They override it.

        `new` are its parts that have not been trained.
        """
