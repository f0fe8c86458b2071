"""Layers: immutable, lazy expressions that NumPy builds."""

from typing import ClassVar

import numpy as np

from dlplugins.core.errors import ShapeError
from dlplugins.core.origins import current_origin
from dlplugins.graph.arrays import is_array
from dlplugins.graph.cell import is_tracing
from dlplugins.graph.display import layer_html
from dlplugins.graph.node import Node
from dlplugins.graph.op import INPUT, as_input
from dlplugins.graph.spec import FLOAT32, FLOAT64, DType, Spec
from dlplugins.ops.elementwise import astype, stop_gradient
from dlplugins.plugins import differentiable
from dlplugins.plugins.differentiable import Data, Unknown
from dlplugins.plugins.training import DoubleTraining, FloatTraining, NDArrayTraining, Training
from dlplugins.runtime.instances import as_layers


class Layers(Training):
    class Layer(differentiable.Layer[Unknown]):
        """A formula. Each run uses the weights as they are then."""

        hp: "Layers"
        scalar_dtype: ClassVar[DType | None] = None

        def __init__(self, differentiable: object) -> None:
            """A layer for anything that has a `DeepLearning` instance."""
            hp, dtype = self.hp, self.scalar_dtype
            is_literal = isinstance(differentiable, float | int | complex | list | tuple)
            if (is_literal or is_array(differentiable)) and not hp.has_own_instance(differentiable):
                inner = as_input(differentiable)
            else:
                inner = as_layers(hp, differentiable)
                if not isinstance(inner, Node):
                    inner = as_input(inner)
            dtype = inner.dtype if dtype is None else dtype
            params = (("dtype", dtype),)
            if inner.dtype.kind == "c":
                Node.__init__(self, *astype.for_complex((inner,), params))
            else:
                Node.__init__(self, astype, (inner,), params, Spec(inner.shape, dtype))
            self.origin = current_origin()
            if self.scalar_dtype is not None and self.shape:
                raise ShapeError(f"A {type(self).__name__} is a scalar, not of shape {self.shape}.")

        def _repr_html_(self) -> str:
            return layer_html(self)

    def constant(self, data: Data) -> differentiable.Layer:
        """An untrained layer that holds a copy of `data`."""
        node = as_input(data)
        if node.source is None or isinstance(data, Node):
            return self.apply(stop_gradient, node)
        layer = self.make_layer(INPUT, (), (), Spec(node.shape, node.dtype))
        source = node.source if node.shape else np.asarray(node.source)
        layer.source = source if is_tracing() else self.executor.backend.resident(source)
        return layer


class FloatLayers(Layers, FloatTraining):
    class FloatLayer(Layers.Layer[Unknown]):
        scalar_dtype = FLOAT32


class DoubleLayers(Layers, DoubleTraining):
    class DoubleLayer(Layers.Layer[Unknown]):
        scalar_dtype = FLOAT64


class NDArrayLayers(Layers, NDArrayTraining):
    class NDArrayLayer(Layers.Layer[Unknown]):
        pass
