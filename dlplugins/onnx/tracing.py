"""Runs a model's Python on placeholders of given sizes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dlplugins.core.origins import Origin, current_origin
from dlplugins.graph.cell import Cell, Transaction, current, within
from dlplugins.graph.guards.observing import observe
from dlplugins.graph.node import Node
from dlplugins.graph.op import CONSTANT, Op, as_node, constant_value, input_node
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import Bundle, Spec
from dlplugins.onnx.axes import Point
from dlplugins.onnx.lowering import lowered, refused
from dlplugins.onnx.operators import ExportError, holds_array
from dlplugins.onnx.signature import Signature, leaf_names
from dlplugins.onnx.watching import Tape, watch
from dlplugins.ops.attention import storing_scores
from dlplugins.ops.bodies import placeholder, values_of
from dlplugins.runtime.computation import Draw, Mode, Stream


@dataclass(eq=False)
class Trace:
    """What the model built. The program's inputs are the placeholders, and then the `leaves`."""

    point: Point
    program: Program
    leaves: list[Node]
    origins: list[Origin | None]
    output_names: list[str]
    numbers: set[int]
    """Those that the model's Python read from variables and attributes."""

    @property
    def data(self) -> list[Spec]:
        """Of the weights and arrays, outside any body."""
        constants = [spec for op, _, _, spec in self.program.instructions if op is CONSTANT]
        return [leaf.spec for leaf in self.leaves] + constants


def array_of(leaf: Node) -> Any:
    """None if it holds a cell, or nothing."""
    if leaf.op is CONSTANT:
        return np.asarray(constant_value(leaf))
    return leaf.source if holds_array(leaf) else None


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


def _called(
    model: Callable[..., object], signature: Signature, like: Node | None, point: Point
) -> tuple[list[Node], Callable[[], object]]:
    """The placeholders are layers of the context of `like`, or else bare."""
    placeholders = [placeholder(each.spec_for(point), like) for each in signature.inputs]
    arguments = signature.arguments(placeholders)
    call = partial(within, storing_scores, True, model, *arguments)
    return placeholders, lambda: within(current, _Rehearsal(), call)


def trace(
    model: Callable[..., object], signature: Signature, like: Node | None, point: Point
) -> Trace:
    placeholders, call = _called(model, signature, like, point)
    returned, guards, *_ = observe(call, [model])
    read = (x for guard in guards.by_subject.values() for x in guard.operands)
    numbers = {int(x) for x in read if type(x) is int or (type(x) is float and math.isfinite(x))}
    outputs, structure = values_of(returned)
    if not outputs:
        raise ExportError(f"The model returned {returned!r}, so there is nothing to export.")
    program, nodes, inputs = flatten(list(map(as_node, outputs)), placeholders)
    leaves = list(map(_leaf, inputs[len(placeholders) :]))
    names = list(leaf_names("output", structure))
    return Trace(point, program, leaves, _origins(nodes), names, numbers)


def _users_operations(program: Program) -> Iterator[Op]:
    for op, slots, params, _ in program.instructions:
        yield from [op] * op.is_traced_for_shapes
        for _, value in op.closed(program.specs_at(slots), params)[1]:
            if isinstance(value, Program):
                yield from _users_operations(value)


def watched(
    model: Callable[..., object], signature: Signature, like: Node | None, traced: Trace
) -> Tape:
    """Calls the model again, to see what its Python does with the extents."""
    for op in set(_users_operations(traced.program)):  # Or their bodies would not run again.
        for cache in ("body", "_cached_infer"):
            getattr(op, cache).cache_clear()
    tape = watch(_called(model, signature, like, traced.point)[1])
    _called(model, signature, like, traced.point)[1]()  # A model that keeps a size is left an int.
    return tape


def lowered_as_it_is(traced: Trace, inputs: list[Node]) -> list[Node]:
    return lowered(traced.program, inputs, traced.leaves, traced.origins)
