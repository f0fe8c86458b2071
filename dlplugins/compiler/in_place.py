"""Finds the cells that a run can change where they lie, and rewrites their new values for that.

A run that fails must change nothing. So each such value becomes one that is computed after every
check, and is the old value again if any failed.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dlplugins.compiler.sparsity import Patch
from dlplugins.graph.cell import Cell
from dlplugins.graph.node import Node
from dlplugins.graph.op import CONSTANT, INPUT, as_node
from dlplugins.graph.op_types import identity, is_elementwise
from dlplugins.graph.program import Graph, flatten
from dlplugins.graph.spec import Value
from dlplugins.ops import assignment
from dlplugins.ops.indexing import gather, scatter_set
from dlplugins.ops.ordering import behind_barrier, checks_passed

_MOST_SPARE_BYTES = 144 << 20
"""Up to here every cell has a spare buffer: an update is then computed once, and not twice."""
_SPARE_BYTES_WHEN_OVER = 32 << 20
_SMALLEST_PATCHED = 1 << 14


class InPlace(NamedTuple):
    writes: dict[Cell, Node]
    undoes: bool
    """Whether some rows are changed before the checks are in, and put back if one fails."""


def in_place_writes(
    reads: Mapping[Cell, Node],
    writes: Mapping[Cell, Node],
    patches: Mapping[Cell, Patch],
    checked: Node,
    saves_memory: bool,
) -> InPlace:
    """`patches` stand for those cells' `writes`. Only if it `saves_memory` are whole cells taken."""
    alike = {c: new for c, new in writes.items() if c in reads and reads[c].spec == new.spec}
    assigned = {
        cell: places
        for cell, new in alike.items()
        if cell not in patches and (places := _assigned_rows(new, reads[cell]))
    }
    rest = {c: new for c, new in alike.items() if c not in patches and c not in assigned}
    rest = {c: new for c, new in rest.items() if not new.spec.weak}  # `where` makes an array of it.
    whole = {cell: rest[cell] for cell in _largest(rest)} if saves_memory else {}
    if not (patches or assigned or whole):
        return InPlace({}, False)
    update = _update(list(whole.values()))
    saved = {
        cell: [(places, gather(reads[cell].reshape(shape), places)) for shape, places in each]
        for cell, each in assigned.items()
    }
    kept = [checked, *update.inputs, *(reads[cell] for cell in (*whole, *patches))]
    kept += [*(writes[cell] for cell in assigned), *(x for each in patches.values() for x in each)]
    kept += [as_node(rows) for each in saved.values() for _, rows in each]
    held = dict(zip(kept, behind_barrier(kept), strict=True))
    passed = checks_passed(held[checked])

    news = update.program(*map(held.__getitem__, update.inputs))
    found: dict[Cell, Value] = {
        c: np.where(passed, new, held[reads[c]]) for c, new in zip(whole, news, strict=True)
    }
    for cell, patch in patches.items():
        old, at, rows = (held[each] for each in (reads[cell], *patch))
        found[cell] = _with_rows(old, at, passed, rows, gather(old, at))
    for cell, each in saved.items():
        found[cell] = held[writes[cell]]
        for (shape, _), (at, old_rows) in zip(assigned[cell], each, strict=True):
            new = found[cell].reshape(shape)
            undone = _with_rows(new, at, passed, gather(new, at), held[as_node(old_rows)])
            found[cell] = undone.reshape(reads[cell].shape)
    return InPlace({cell: as_node(value) for cell, value in found.items()}, bool(assigned))


def _with_rows(x: Value, places: Value, passed: Value, new: Value, old: Value) -> Value:
    return scatter_set(x, np.where(passed, new, old), places, is_distinct=False)


def _assigned_rows(new: Node, old: Node) -> list[tuple[tuple[int, ...], Value]]:
    """If `new` is `old` with a few rows assigned: for each assignment its rows' shape and places."""
    found = []
    while new is not old and old.size >= _SMALLEST_PATCHED:
        if new.op in assignment.ASSIGNMENTS:
            rows, places, _ = assignment.by_rows(*new.operands, **dict(new.params))
            found.append((rows.shape, places))
        elif new.op is not identity:
            return []
        new = new.operands[0]
    return found


def _largest(writes: Mapping[Cell, Node]) -> Iterator[Cell]:
    """Cells of one size go together, since a weight's State is updated along with it."""
    nbytes = {cell: node.size * node.dtype.itemsize for cell, node in writes.items()}
    left, smallest = sum(nbytes.values()), 0
    if left > _MOST_SPARE_BYTES:
        for cell in sorted(nbytes, key=lambda cell: -nbytes[cell]):
            if left > _SPARE_BYTES_WHEN_OVER or nbytes[cell] == smallest:
                left, smallest = left - nbytes[cell], nbytes[cell]
                yield cell


def _update(roots: list[Node]) -> Graph:
    """The elementwise work that leads to `roots`, from as few whole arrays as it can."""
    shapes = {root.shape for root in roots}

    def is_leaf(node: Node) -> bool:
        is_inner = node.shape in shapes and node.operands and is_elementwise(node)
        return not is_inner and node.op is not CONSTANT

    # Each node's sources, unless it depends on a cell. Parts of a delta are kept as their sum.
    sources: dict[Node, set[Node] | None] = {}
    sums: set[Node] = set()
    for node in flatten(roots, is_known=is_leaf).nodes:
        if is_leaf(node):
            is_whole = node.shape in shapes
            sources[node] = None if is_whole and node.op is INPUT else {node} if is_whole else set()
        elif None in (parts := [sources[operand] for operand in node.operands]):
            sources[node] = None
        elif len(joined := set[Node]().union(*filter(None, parts))) > 1:
            sums.add(node)
            sources[node] = {node}
        else:
            sources[node] = joined
    return flatten(roots, is_known=lambda node: node in sums or is_leaf(node))
