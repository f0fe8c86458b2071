"""What `scan` and `cond` share: tracing a Python function over trees, and splitting a derivative."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dlplugins.core.trees import Structure, children, flatten_tree
from dlplugins.graph.cell import Cell, within
from dlplugins.graph.differentiation import chosen_inputs, linearize, push_forward
from dlplugins.graph.node import Node
from dlplugins.graph.op import CONSTANT, INPUT, Op, as_node, as_value, filled, input_node
from dlplugins.graph.program import Program
from dlplugins.graph.spec import Parts, Spec, Value
from dlplugins.ops.effects import Effects, scope
from dlplugins.ops.writes import Writes, with_writes_held

T = TypeVar("T")

# The step number of each scan that is being traced, outermost first. Draws depend on them.
enclosing_steps: ContextVar[tuple[Node, ...]] = ContextVar("enclosing_steps", default=())


class Body(NamedTuple):
    """A step of a scan, or a side of a branch, that is being traced."""

    construct: Any
    """For a step, the counter of its scan."""
    side: int | None
    """None for a step."""
    derivatives: list[tuple[Sequence[Node], Sequence[Node]]]
    """What has been differentiated within it, and by what."""
    firsts: Mapping[Node, Callable[[], Node]] = MappingProxyType({})
    """For each placeholder, builds what it stands for at the first turn."""


# Outermost first.
enclosing_bodies: ContextVar[tuple[Body, ...]] = ContextVar("enclosing_bodies", default=())


def traced_body(
    body: Body, effects: Effects | None, call: Callable[[], T], carried: Mapping[Cell, Node]
) -> tuple[T, Writes]:
    """Calls the user's function for a step or a branch. Returns its result, and its writes."""
    bodies = (*enclosing_bodies.get(), body)
    held = partial(with_writes_held, call, carried)
    return within(scope, effects, lambda: within(enclosing_bodies, bodies, held))


def is_outside(start: int, node: Node) -> bool:
    """Whether it is an operand, and no part, of a body that was begun at that birth."""
    # A stable form that skips a node from outside stays there, where `grad` can undo it.
    skipped = node.written_as[1] if node.written_as else ()
    birth = min(each.birth for each in (node, *skipped))
    return birth < start and node.op is not CONSTANT and isinstance(node.spec, Spec)


def is_data(tree: object) -> bool:
    """Whether a list is an array written out, and so not a tree of separate values."""
    if not isinstance(tree, list) or not tree:
        return False
    return all(isinstance(item, int | float | np.number) or is_data(item) for item in tree)


def values_of(tree: object) -> tuple[list[Value], Structure]:
    leaves, structure = flatten_tree(tree, is_data)
    return [as_value(leaf) for leaf in leaves], structure


def values_like(tree: object, structure: Structure) -> list[Value] | None:
    """The values of `tree` in the order of `structure`, matched by key. None if they do not fit."""
    parts = children(tree)
    if structure is None:
        return [as_value(tree)] if parts is None or isinstance(tree, list) else None
    if parts is None or parts.keys() != set(structure.keys):
        return None
    values = []
    for key, child in zip(structure.keys, structure.children, strict=True):
        if (found := values_like(parts[key], child)) is None:
            return None
        values += found
    return values


def first_layer(values: Sequence[object]) -> Node | None:
    return next((each for each in values if isinstance(each, Node) and each.hp is not None), None)


def in_context(op: Op, results: Sequence[Node]) -> Callable[..., Value]:
    """`op`, making a layer if its body gives one. A body that only draws has no layer as operand."""
    like = first_layer(results)
    return op if like is None else partial(like.hp.apply, op)


def maker(like: Node | None) -> Callable[..., Node]:
    """What makes nodes in the context of `like`, if it has one."""
    return Node if like is None or like.hp is None else like.hp.make_layer


def placeholder(spec: Spec, like: Node | None) -> Node:
    """An input of a body. Under a layer it is a layer, so that plugins see the body built."""
    return maker(like)(INPUT, (), (), spec)


def or_zeros(value: Value | None, spec: Spec) -> Value:
    return filled(spec, 0) if value is None else value


def each_or_zeros(deltas: Parts, specs: Iterable[Spec]) -> list[Value]:
    return [or_zeros(deltas.get(part), spec) for part, spec in enumerate(specs)]


def seed_for(spec: Spec) -> Node:
    """A placeholder for a delta or a tangent, which is never a Python number."""
    return input_node(spec._replace(weak=False))


class Pulled:
    """A body's forward and backward passes, on placeholders."""

    def __init__(self, body: Program, wanted: Sequence[bool]) -> None:
        self.inputs = [input_node(spec) for spec in body.input_specs]
        results, pullback = linearize(body, self.inputs, wanted)
        self.results = [as_node(result) for result in results]
        self.seeds = list(map(seed_for, body.output_specs))
        self.deltas = pullback(self.seeds)

    def delta(self, at: int) -> Node:
        return as_node(or_zeros(self.deltas[at], self.inputs[at].spec))


class Pushed:
    """A body in forward mode, on placeholders. `seeds` are the tangents of the wanted inputs."""

    def __init__(self, body: Program, wanted: Sequence[bool]) -> None:
        self.inputs = [input_node(spec) for spec in body.input_specs]
        pairs = zip(body.input_specs, wanted, strict=True)
        self.seeds = [seed_for(spec) if on else None for spec, on in pairs]
        by_slot = chosen_inputs(body, self.seeds)
        self.results, self.tangents = push_forward(body, self.inputs, by_slot)

    def tangent(self, at: int) -> Node:
        return as_node(or_zeros(self.tangents[at], self.results[at].spec))
