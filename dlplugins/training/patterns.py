"""Forms that a loss's graph takes, which can be told without knowing where its rows are."""

from collections.abc import Callable

from dlplugins.graph.node import Node
from dlplugins.graph.op_types import bundle
from dlplugins.graph.program import Program, flatten
from dlplugins.ops import elementwise
from dlplugins.ops.statistics import root
from dlplugins.training.rows import skeleton
from dlplugins.training.scaling import ADDING


def summands_of(node: Node) -> list[Node]:
    """What a loop has added up, if each turn added one term."""
    turns = []
    while node.op is elementwise.add:
        node, last = node.operands
        turns.append(last)
    return [node, *turns[::-1]]


def carries_used(body: Program, carry: int) -> list[int]:
    """Those that a turn computes `carry` from, other than by adding to it."""
    nodes = skeleton(body)
    carries = [nodes[slot] for slot in body.input_slots[: len(body.outputs)]]
    roots = [nodes[body.outputs[carry]]]
    if adds_to(body, carry):
        roots = list(roots[0].operands)
        roots.remove(carries[carry])
    used = set(flatten(roots).inputs)
    return [at for at, each in enumerate(carries) if each in used]


def by_parts(body: Program) -> Program | None:
    """With an output for each part of its one result."""
    nodes = skeleton(body)
    if (result := nodes[body.outputs[0]]).op is not bundle:
        return None
    return flatten(result.operands, [nodes[slot] for slot in body.input_slots]).program


def adds_to(body: Program, carry: int) -> bool:
    op, slots, _, _ = body.instructions[body.outputs[carry]]
    return op in ADDING and body.input_slots[carry] in slots


def under_a_squared_root(node: Node, is_two: Callable[[Node], bool]) -> Node | None:
    """As in `norm(errors) ** 2`."""
    first, last = node.operands[0], node.operands[-1]
    if first.op not in (root, elementwise.sqrt):
        return None
    is_square = node.op is elementwise.multiply and first is last
    return (
        first.operands[0] if is_square or (node.op is elementwise.power and is_two(last)) else None
    )
