"""Finds the calls of `eigh` whose results would be the same if any eigenvector changed its sign."""

from collections.abc import Sequence
from functools import reduce

from dlplugins.graph.node import Node
from dlplugins.graph.op_types import pick
from dlplugins.ops import elementwise, shapes, ufuncs
from dlplugins.ops.products import contract

_Signs = frozenset[tuple[object, ...]]
"""A value is multiplied by one sign for each: that of the vector which these of its axes number."""
_NONE: _Signs = frozenset()
_PRODUCTS = elementwise.multiply, elementwise.divide, elementwise.chain
_SUMS = elementwise.add, elementwise.subtract, elementwise.negative, elementwise.astype


def hides_signs(call: Node, nodes: Sequence[Node], outputs: Sequence[Node]) -> bool:
    signed: dict[Node, _Signs] = {}
    for node in nodes:
        if any(x is call for x in node.operands):
            if node.op is not pick:
                return False
            if dict(node.params)["part"] == 1:
                # Axes count from the last, as they broadcast.
                own = (*range(-node.ndim, -2), -1)
                signed[node] = frozenset([tuple(at for at in own if node.shape[at] != 1)])
        elif not signed.keys().isdisjoint(node.operands):
            if (signs := _of(node, [signed.get(x, _NONE) for x in node.operands])) is None:
                return False
            signed.update({node: signs} if signs else {})
    return call not in set(outputs) and signed.keys().isdisjoint(outputs)


def _renamed(signs: _Signs, names: dict[object, object]) -> _Signs | None:
    if not all(axis in names for axes in signs for axis in axes):
        return None
    return frozenset(tuple(map(names.__getitem__, axes)) for axes in signs)


def _of(node: Node, given: list[_Signs]) -> _Signs | None:
    """None if the signs change it in any other way."""
    op, params, first = node.op, dict(node.params), node.operands[0]
    if node.dtype.kind != "f":
        return None
    if op in _PRODUCTS:
        return reduce(frozenset.symmetric_difference, given)
    if op in _SUMS or op is shapes.broadcast:
        return given[0] if len(set(given)) == 1 else None
    if op is elementwise.absolute:
        return _NONE
    if op is ufuncs.copysign:
        return given[1]
    if op is shapes.transpose:
        moves = enumerate(params["axes"])
        return _renamed(given[0], {old - node.ndim: new - node.ndim for new, old in moves})
    if op is shapes.reshape:
        old, new = ([at for at in range(-x.ndim, 0) if x.shape[at] != 1] for x in (first, node))
        is_kept = [first.shape[at] for at in old] == [node.shape[at] for at in new]
        return _renamed(given[0], dict(zip(old, new, strict=True))) if is_kept else None
    if op is contract:
        *sides, result = params["labels"]
        left, right = (
            frozenset(tuple(labels[at] for at in axes) for axes in signs)
            for signs, labels in zip(given, sides, strict=True)
        )
        return _renamed(left ^ right, {x: at - len(result) for at, x in enumerate(result)})
    return None
