"""Writes a lowered graph as an ONNX model."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper
from onnx.numpy_helper import from_array

from dlplugins.graph.cell import Cell
from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import INPUT, input_node
from dlplugins.graph.op_types import pick
from dlplugins.graph.program import Program
from dlplugins.graph.spec import INT64, Bundle, DType, Spec, parts_of
from dlplugins.graph.storage import unpacked
from dlplugins.onnx.covering import Exported
from dlplugins.onnx.extents import SizeWriter
from dlplugins.onnx.lowering import ALIAS
from dlplugins.onnx.operators import SIZES
from dlplugins.onnx.signature import Signature

# ONNX Runtime loads these from its release 1.18.
OPSET, IR_VERSION = 20, 9


def _declared(name: str, dtype: DType, shape: Iterable[int | str | None]) -> ValueInfoProto:
    extents = [each if each is None or isinstance(each, str) else int(each) for each in shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), extents)


class Writer:
    def __init__(self, paths: dict[Cell, str]) -> None:
        self._paths = paths
        self._taken: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._initializers: dict[object, TensorProto] = {}
        self._first: dict[object, NodeProto] = {}
        """The nodes that compute sizes. They come first, where every body can see them."""

    def model(self, exported: Exported, signature: Signature, names: list[str]) -> ModelProto:
        """`names` are those of the outputs."""
        program, _, leaves = exported.graph
        self._taken.update(signature.names, names)
        self._sizes = SizeWriter(signature, self._size_node, self._integer)
        held = map(self._initializer, leaves[len(signature.names) :])
        nodes = self._nodes(program, [*signature.names, *held], names)
        inputs = [
            _declared(name, spec.dtype, (free.get(at, n) for at, n in enumerate(spec.shape)))
            for name, (spec, free) in zip(signature.names, signature.inputs, strict=True)
        ]
        dtypes = [spec.dtype for spec in program.output_specs]
        outputs = list(map(_declared, names, dtypes, exported.output_shapes))
        graph = helper.make_graph([*self._first.values(), *nodes], "model", inputs, outputs)
        versions = {"opset_imports": [helper.make_opsetid("", OPSET)], "ir_version": IR_VERSION}
        model = helper.make_model(graph, producer_name="dlplugins", **versions)
        model.graph.initializer.extend(self._initializers.values())
        return model

    def _unique(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name

    def _initializer(self, leaf: Node) -> str:
        """Equal constants share one, and so do the uses of a cell."""
        source = leaf.source
        if isinstance(source, Cell):
            key: object = source
            value = unpacked(source.read())
            name = self._paths.get(source) or getattr(leaf, "name", "") or "state"
        else:
            key, value, name = (source.dtype, source.shape, source.tobytes()), source, "constant"
        if key not in self._initializers:
            self._initializers[key] = from_array(np.asarray(value), self._unique(name))
        return str(self._initializers[key].name)

    def _integer(self, number: int) -> str:
        return self._initializer(input_node(Spec((1,), INT64), np.array([number], INT64)))

    def _size_node(self, kind: str, *inputs: str, **attributes: int) -> str:
        key = (kind, inputs, params := tuple(attributes.items()))
        if key not in self._first:
            self._first[key] = self._node(kind, list(inputs), [self._unique(kind)], params)
        return str(self._first[key].name)

    def _nodes(self, program: Program, inputs: list[str], outputs: list[str]) -> list[NodeProto]:
        given, nodes = iter(inputs), []
        values: list[Any] = []  # For each instruction its name, or a name for each of its results.
        written: dict[object, list[str]] = {}
        for op, slots, params, spec in program.instructions:
            operands = [values[slot] for slot in slots]
            if op is INPUT:
                values.append(next(given))
            elif op is ALIAS:
                values.append(operands[0])
            elif op is SIZES:
                values.append(self._sizes.vector(params[0][1]))
            elif op is pick:
                values.append(operands[0][dict(params)["part"]])
            else:
                key = (op, *operands, params)
                if key not in written:
                    written[key] = [self._unique(op.name) for _ in parts_of(spec)]
                    nodes.append(self._node(op.name, operands, written[key], params))
                values.append(written[key] if isinstance(spec, Bundle) else written[key][0])
        # An output needs a node of its own, even if it is an input, a weight or another output.
        pairs = zip(program.outputs, outputs, strict=True)
        return nodes + [self._node("Identity", [values[slot]], [name], ()) for slot, name in pairs]

    def _node(self, kind: str, inputs: list[str], results: list[str], params: Params) -> NodeProto:
        """A body names what it uses from outside, and so takes only its own values as inputs."""
        attributes = dict(params)
        own = attributes.pop("scanned", 0)
        passed = own or (1 if kind == "If" else len(inputs))
        for name, value in attributes.items():
            if isinstance(value, Program):
                attributes[name] = self._body(name, value, own, inputs[passed:])
            elif isinstance(value, np.dtype):
                attributes[name] = helper.np_dtype_to_tensor_dtype(value)
        return helper.make_node(kind, inputs[:passed], results, results[0], **attributes)

    def _body(self, name: str, program: Program, own: int, outside: list[str]) -> GraphProto:
        def declared(role: str, specs: list[Spec]) -> list[ValueInfoProto]:
            return [_declared(self._unique(role), x.dtype, [None] * len(x.shape)) for x in specs]

        inputs = declared("held", program.input_specs[:own])
        outputs = declared("result", program.output_specs)
        names = [each.name for each in inputs] + outside
        nodes = self._nodes(program, names, [each.name for each in outputs])
        return helper.make_graph(nodes, name, inputs, outputs)
