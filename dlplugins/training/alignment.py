"""Tells the arrays that lie along a batch's rows, as a mask does, from those that all rows share."""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from dlplugins.graph.node import Node
from dlplugins.graph.op_types import Elementwise
from dlplugins.graph.program import Program
from dlplugins.graph.spec import Spec
from dlplugins.ops.products import matmul
from dlplugins.training.rows import Place, bodies_of, places_in, skeleton

Axes = set[int | None]


class Alignment(NamedTuple):
    """Slots of the arrays that meet what is learnt."""

    along: tuple[int, ...]
    across: tuple[int, ...]


def alignment_of(program: Program, inputs: tuple[Place, ...]) -> Alignment:
    found = dict(zip(program.input_slots, _row_axes(program, inputs), strict=True))
    along = tuple(slot for slot, axes in found.items() if axes - {None})
    return Alignment(along, tuple(slot for slot, axes in found.items() if axes == {None}))


@lru_cache(maxsize=1024)
def _row_axes(program: Program, inputs: tuple[Place, ...]) -> list[Axes]:
    """For each input, the axis that the rows have in each of its uses."""
    nodes, places = skeleton(program), places_in(program, inputs)
    found: defaultdict[int, Axes] = defaultdict(set)
    for slot in reversed(range(len(nodes))):
        node, place, slots = nodes[slot], places[slot], program.instructions[slot][1]
        given = [places[each] for each in slots]
        for at, operand in enumerate(slots):
            is_number = type(nodes[operand].spec) is Spec and not nodes[operand].shape
            if given[at].is_learnt or not given[at].is_data or is_number:
                continue
            if place.is_learnt:
                found[operand] |= _meeting(node, at, place, given)
            else:
                found[operand] |= {_below(node, at, axis, given[at]) for axis in found[slot]}
    return [found[slot] for slot in program.input_slots]


def _meeting(node: Node, at: int, place: Place, given: list[Place]) -> Axes:
    if place.examples:
        return {0}  # Whatever meets one example may be its own.
    if isinstance(node.op, Elementwise):
        return {_below(node, at, place.axis, given[at])}
    if node.op is matmul and at and given[0].is_data:
        return {0 if given[0].axis == node.operands[0].ndim - 1 or node.ndim > 2 else None}
    if bodies := bodies_of(node, given):
        uses = (_row_axes(body, inner)[at - len(given)] for body, inner in bodies)
        return set[int | None]().union(*uses)
    return {given[at].axis or 0}


def _below(node: Node, at: int, axis: int | None, place: Place) -> int | None:
    """The axis of an operand that becomes that of the result."""
    if axis is None or not isinstance(node.op, Elementwise):
        return axis if axis is None else place.axis or 0
    operand = node.operands[at]
    own = axis - node.ndim + operand.ndim
    return own if 0 <= own < operand.ndim and operand.shape[own] == node.shape[axis] else None
