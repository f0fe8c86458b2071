"""The plugin that every operator passes through as a graph is built."""

import numpy as np

from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import NeedsPartsError, Op, as_input
from dlplugins.graph.spec import Spec
from dlplugins.plugins.differentiable import Layer
from dlplugins.plugins.runtime import Runtime

_SCALAR_KINDS = {np.dtype(np.float32): "FloatLayer", np.dtype(np.float64): "DoubleLayer"}


class Operators(Runtime):
    def apply(self, op: Op, *operands: object, **params: object) -> Layer:
        """Builds the layer for one operation. Override it to see or change what users write."""
        nodes = tuple([each if isinstance(each, Node) else as_input(each) for each in operands])
        items = tuple(params.items())
        try:
            return self.make_layer(op, nodes, items, op.result(nodes, items))
        except NeedsPartsError:
            pass
        return self.make_layer(*op.for_complex(nodes, items))

    def make_layer(self, op: Op, operands: tuple[Node, ...], params: Params, spec: Spec) -> Layer:
        """A layer of the kind that suits `spec`."""
        if type(spec) is not Spec:
            kind = "Layer"
        else:
            kind = "NDArrayLayer" if spec.shape else _SCALAR_KINDS.get(spec.dtype, "Layer")
        layer: Layer = object.__new__(getattr(self, kind))
        Node.__init__(layer, op, operands, params, spec)
        return layer
