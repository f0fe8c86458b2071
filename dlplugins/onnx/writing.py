"""Writes a lowered graph as an ONNX model."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dlplugins.graph.cell import Cell
from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import INPUT
from dlplugins.graph.op_types import pick
from dlplugins.graph.program import Program
from dlplugins.graph.spec import Bundle, DType
from dlplugins.onnx.batching import Exported
from dlplugins.onnx.lowering import ALIAS
from dlplugins.onnx.signature import Signature

# ONNX Runtime loads these from its release 1.18.
OPSET, IR_VERSION = 20, 9


class Writer:
    def __init__(self, onnx: Any, paths: dict[Cell, str]) -> None:
        self._onnx, self._helper, self._paths = onnx, onnx.helper, paths
        self._taken: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._initializers: dict[object, Any] = {}

    def model(self, exported: Exported, signature: Signature, output_names: list[str]) -> Any:
        program, _, leaves = exported.graph
        self._taken.update(signature.names, output_names)
        held = map(self._initializer, leaves[len(signature.names) :])
        nodes = self._nodes(program, [*signature.names, *held], output_names)
        inputs = [
            self._declared(name, each.spec.dtype, each.shape_for("batch"))
            for name, each in zip(signature.names, signature.inputs, strict=True)
        ]
        dtypes = [spec.dtype for spec in program.output_specs]
        outputs = list(map(self._declared, output_names, dtypes, exported.output_shapes))
        model = self._helper.make_model(
            self._helper.make_graph(nodes, "model", inputs, outputs),
            opset_imports=[self._helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="dlplugins",
        )
        model.graph.initializer.extend(self._initializers.values())
        return model

    def _unique(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name

    def _declared(self, name: str, dtype: DType, shape: Iterable[int | str | None]) -> Any:
        kind = self._helper.np_dtype_to_tensor_dtype(dtype)
        extents = [each if each is None or isinstance(each, str) else int(each) for each in shape]
        return self._helper.make_tensor_value_info(name, kind, extents)

    def _initializer(self, leaf: Node) -> str:
        """Equal constants share one, and so do the uses of a cell."""
        source = leaf.source
        if isinstance(source, Cell):
            key: object = source
            value, name = source.read(), self._paths.get(source) or getattr(leaf, "name", "state")
        else:
            key, value, name = (source.dtype, source.shape, source.tobytes()), source, "constant"
        if key not in self._initializers:
            tensor = self._onnx.numpy_helper.from_array(np.asarray(value), self._unique(name))
            self._initializers[key] = tensor
        return str(self._initializers[key].name)

    def _nodes(self, program: Program, inputs: Sequence[str], outputs: Sequence[str]) -> list[Any]:
        given, nodes = iter(inputs), []
        values: list[Any] = []  # For each instruction its name, or a name for each of its results.
        written: dict[object, list[str]] = {}
        for op, slots, params, spec in program.instructions:
            operands = [values[slot] for slot in slots]
            if op is INPUT:
                values.append(next(given))
            elif op is ALIAS:
                values.append(operands[0])
            elif op is pick:
                values.append(operands[0][dict(params)["part"]])
            else:
                key = (op, *operands, params)
                if key not in written:
                    count = len(spec.parts) if isinstance(spec, Bundle) else 1
                    written[key] = [self._unique(op.name) for _ in range(count)]
                    nodes.append(self._node(op.name, operands, written[key], params))
                values.append(written[key] if isinstance(spec, Bundle) else written[key][0])
        # An output needs a node of its own, even if it is an input, a weight or another output.
        pairs = zip(program.outputs, outputs, strict=True)
        return nodes + [self._node("Identity", [values[slot]], [name], ()) for slot, name in pairs]

    def _node(self, kind: str, operands: list[str], results: list[str], params: Params) -> Any:
        """A body names what it uses from outside, and so takes only its own values as inputs."""
        attributes = dict(params)
        own = attributes.pop("scanned", 0)
        passed = own or (1 if kind == "If" else len(operands))
        for name, value in attributes.items():
            if isinstance(value, Program):
                attributes[name] = self._body(name, value, own, operands[passed:])
            elif isinstance(value, np.dtype):
                attributes[name] = self._helper.np_dtype_to_tensor_dtype(value)
        return self._helper.make_node(kind, operands[:passed], results, results[0], **attributes)

    def _body(self, name: str, program: Program, own: int, outside: list[str]) -> Any:
        inputs, outputs = (
            [self._declared(self._unique(role), x.dtype, [None] * len(x.shape)) for x in specs]
            for role, specs in (
                ("held", program.input_specs[:own]),
                ("result", program.output_specs),
            )
        )
        names = [each.name for each in inputs] + outside
        nodes = self._nodes(program, names, [each.name for each in outputs])
        return self._helper.make_graph(nodes, name, inputs, outputs)
