"""The plugin that makes models. Any of them can be extended by a nested class of its name."""

import math
from typing import Annotated, Any

import numpy as np

from dlplugins.core.hyperparameters import Satisfies
from dlplugins.graph.spec import Value
from dlplugins.nn.convolution import per_axis
from dlplugins.nn.linear import dense
from dlplugins.nn.model import Model
from dlplugins.plugins.layers import DoubleLayers, FloatLayers, NDArrayLayers
from dlplugins.plugins.weights import NDArrayWeights


def _is_float_dtype(given: Any) -> bool:
    try:
        return given is not None and np.dtype(given) in (np.float32, np.float64)
    except TypeError:
        return False


class Models(NDArrayWeights, NDArrayLayers, FloatLayers, DoubleLayers):
    dtype: Annotated[Any, Satisfies("float32 or float64", _is_float_dtype, np.dtype)] = np.float32

    class Dense(Model):
        """`x @ weight + bias`, from (..., inputs) to (..., outputs).

        `weight` is (inputs, outputs). It and `bias` start uniform within `1 / sqrt(inputs)`.
        """

        hp: "Models"

        def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
            (inputs,), (outputs,) = (
                per_axis("inputs", inputs, 1, 1),
                per_axis("outputs", outputs, 1, 1),
            )
            bound = 1 / math.sqrt(inputs)
            self.weight = self.hp.uniform_weight((inputs, outputs), bound)
            self.bias = self.hp.uniform_weight((outputs,), bound) if bias else None

        def forward(self, x: Any) -> Value:
            return dense(x, self.weight) if self.bias is None else dense(x, self.weight, self.bias)

    def uniform_weight(self, shape: tuple[int, ...], bound: float) -> Any:
        return self.NDArrayWeight(self.rng.uniform(-bound, bound, shape).astype(self.dtype))
