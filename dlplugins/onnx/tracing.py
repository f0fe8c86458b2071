"""Runs a model's Python on placeholders of one batch size, and lowers what it builds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dlplugins.core.origins import Origin, current_origin
from dlplugins.graph.cell import Cell, Transaction, current, within
from dlplugins.graph.guards.observing import observe
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_node, input_node
from dlplugins.graph.program import Graph, flatten
from dlplugins.graph.spec import Bundle
from dlplugins.onnx.lowering import lower, refusals, refused
from dlplugins.onnx.operators import ExportError
from dlplugins.onnx.signature import Signature, leaf_names
from dlplugins.ops.bodies import placeholder, values_of
from dlplugins.runtime.computation import Draw, Mode, Stream


class Trace(NamedTuple):
    """A lowered graph. Its inputs are the placeholders, then leaves that hold cells and arrays."""

    batch: int
    graph: Graph
    output_names: list[str]

    @property
    def data_size(self) -> int:
        held = {id(leaf.source): leaf for leaf in self.graph.inputs if leaf.source is not None}
        return sum(leaf.size * leaf.dtype.itemsize for leaf in held.values())


class _Rehearsal(Transaction):
    """Reads give the values of now. Writes are never committed."""

    traced = takes_nodes = True

    def refuse(self, action: str) -> None:
        raise ExportError(
            f"An ONNX file holds no Python, so a model that is exported cannot {action}. "
            "Do that before exporting. To branch, use `cond` or `np.where`.",
            current_origin(),
        )


def _leaf(node: Node) -> Node:
    source = node.source
    if type(source) is Cell:
        return node
    if source is None:
        return refused("input", "it is an argument of another function", node.spec, node.origin)
    if source is Draw or type(source) is Stream:
        return refused("hp.random", "it is a random stream", node.spec, node.origin)
    return input_node(node.spec, np.asarray(False if type(source) is Mode else source))


def _origins(nodes: list[Node]) -> list[Origin | None]:
    """A loop or a branch has no line of its own, but its results do."""
    borrowed = {x: n.origin for n in nodes for x in n.operands if isinstance(x.spec, Bundle)}
    return [node.origin or borrowed.get(node) for node in nodes]


def trace(
    model: Callable[..., object], signature: Signature, like: Node | None, batch: int
) -> Trace:
    """The placeholders are layers of the context of `like`, or else bare."""
    specs = [each.spec._replace(shape=each.shape_for(batch)) for each in signature.inputs]
    placeholders = [placeholder(spec, like) for spec in specs]
    arguments = signature.arguments(placeholders)
    returned = observe(lambda: within(current, _Rehearsal(), model, *arguments), [model]).result
    outputs, structure = values_of(returned)
    if not outputs:
        raise ExportError(f"The model returned {returned!r}, so there is nothing to export.")
    program, nodes, leaves = flatten(list(map(as_node, outputs)), placeholders)
    inputs = list(map(input_node, specs))
    roots = lower(program, inputs + list(map(_leaf, leaves[len(inputs) :])), _origins(nodes))
    traced = Trace(batch, flatten(roots, inputs), list(leaf_names("output", structure)))
    if error := next(refusals(traced.graph.program), None):
        raise error
    return traced
