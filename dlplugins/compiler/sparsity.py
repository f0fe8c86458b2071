"""Finds the writes that change only the rows of a table that a step looked up.

An embedding's delta is zero in every other row. If the optimizer's own arithmetic shows that a zero
delta changes nothing, as plain descent's and Adagrad's does, those rows need not be computed.
"""

from collections.abc import Callable, Collection, Mapping
from enum import Enum
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from toolz import unique

from dlplugins.graph.cell import Cell
from dlplugins.graph.node import Node
from dlplugins.graph.op import CONSTANT, INPUT, as_node, constant_value
from dlplugins.graph.op_types import Elementwise, identity
from dlplugins.graph.program import Graph, flatten
from dlplugins.graph.sizes import hint, varies
from dlplugins.graph.spans import span
from dlplugins.graph.spec import Value
from dlplugins.ops import elementwise as ops
from dlplugins.ops.indexing import gather, last_writers, scatter
from dlplugins.ops.shapes import select
from dlplugins.ops.subnormals import flushed

_SMALLEST_TABLE = 1 << 16
_ROWS_PER_LOOKUP = 8
"""With fewer, walking the whole table in order is as quick."""
_KEEP_ZERO = (ops.divide, ops.negative, ops.astype, ops.sign)

_Fact = Enum("_Fact", "ZERO TRUE")
# What a node is in the rows that were not looked up: a fact, or the node that it equals there.
_Elsewhere = _Fact | Node


class Patch(NamedTuple):
    """New values for some rows. Where an index repeats, its values do too."""

    indices: Node
    rows: Node


class Sparse(NamedTuple):
    patches: dict[Cell, Patch]
    conditions: list[Node]
    zeros: list[Cell]
    """The numbers, such as a weight decay, that must stay 0 for the patches to be right."""


def sparse_writes(
    reads: Mapping[Cell, Node], writes: Mapping[Cell, Node], conditions: list[Node]
) -> Sparse:
    regions = {cell: region for cell, node in writes.items() if (region := _region(node))}
    if not regions:
        return Sparse({}, conditions, [])
    numbers = {node: cell for cell, node in reads.items() if not node.shape}
    zeros = {x: cell for x, cell in numbers.items() if cell not in writes and not cell.stored()}
    now = partial(_present_value, numbers)
    unchanged = {
        cell: region
        for cell, region in regions.items()
        if _elsewhere(region, zeros) is reads.get(cell)
        and writes[cell].spec == reads[cell].spec
        and _holds_on_zeros(region, now)
    }
    if not unchanged:
        return Sparse({}, conditions, [])
    checked = [(each, _region(each)) for each in conditions]
    holding = {
        c: region
        for c, region in checked
        if region and _elsewhere(region, zeros) is _Fact.TRUE and _holds_on_zeros(region, now)
    }
    narrowed = [*unchanged.values(), *holding.values()]
    assumed = list(unique(leaf for region in narrowed for leaf in region.inputs if leaf in zeros))
    patches = {cell: _patch(region) for cell, region in unchanged.items()}
    checks = [_patch(holding[each]).rows if each in holding else each for each in conditions]
    checks += [as_node(ops.equal(leaf, 0)) for leaf in assumed]
    checks += [as_node(_holds_on_zeros(region, lambda leaf: leaf)) for region in narrowed]
    return Sparse(patches, checks, [zeros[leaf] for leaf in assumed])


def _region(root: Node) -> Graph | None:
    """The elementwise work that leads to `root`, if it starts from the deltas of a few rows."""
    if varies(root.size) or root.size < _SMALLEST_TABLE:
        return None

    def is_leaf(node: Node) -> bool:
        is_elementwise = isinstance(node.op, Elementwise) or node.op in (identity, flushed)
        return node.shape != root.shape or not is_elementwise

    region = flatten([root], is_known=is_leaf)
    lookups = sum(delta.operands[1].size for delta in _deltas(region))
    rows = hint(lookups) * (1 if varies(lookups) else _ROWS_PER_LOOKUP)  # Hints run high.
    return region if 0 < rows <= len(root) else None


def _deltas(region: Graph) -> list[Node]:
    shape = region.nodes[-1].shape
    scatters = (leaf for leaf in region.inputs if leaf.op is scatter)
    return [each for each in scatters if len(each.operands) == 2 and each.shape == shape]


def _elsewhere(region: Graph, zeros: Collection[Node]) -> _Elsewhere:
    """The region's result in the other rows. `_holds_on_zeros` checks that 0 * x and 0 / x are 0."""
    deltas = set(_deltas(region))
    known: list[_Elsewhere] = []
    for node, (op, slots, *_) in zip(region.nodes, region.program.instructions, strict=True):
        if op is INPUT:
            is_zero = node.op is CONSTANT and not node.shape and not constant_value(node)
            known.append(_Fact.ZERO if is_zero or node in deltas or node in zeros else node)
        else:
            known.append(_deduced(node, *(known[slot] for slot in slots)))
    return known[-1]


def _deduced(node: Node, first: _Elsewhere, *others: _Elsewhere) -> _Elsewhere:
    op, zero, last = node.op, _Fact.ZERO, (first, *others)[-1]
    if op is ops.multiply and zero in {first, last}:
        return zero
    if first is zero and (op in _KEEP_ZERO or _is_power(node)):
        return zero
    is_finite = first is zero or (isinstance(first, Node) and type(first.source) is Cell)
    if (op is ops.isfinite and is_finite) or (op is ops.equal and first is last):
        return _Fact.TRUE
    if op is ops.bitwise_or and _Fact.TRUE in {first, last} and node.dtype.kind == "b":
        return _Fact.TRUE
    if op in (identity, flushed) or (op in (ops.add, ops.subtract) and last is zero):
        kept = first
    else:
        kept = last if op is ops.add and first is zero else node
    return kept if kept is zero or (isinstance(kept, Node) and kept.spec == node.spec) else node


def _is_power(node: Node) -> bool:
    """Whether a node raises to a positive constant."""
    exponent = node.operands[-1]
    return node.op is ops.power and exponent.op is CONSTANT and np.min(constant_value(exponent)) > 0


def _holds_on_zeros(region: Graph, value_of: Callable[[Node], Value]) -> Value | np.bool:
    """Whether a row of zeros, as State starts, gives what was deduced, and not 0 / 0 or 0 * inf."""
    blank = [
        np.zeros((), leaf.dtype) if _varies_by_row(leaf, region) else value_of(leaf)
        for leaf in region.inputs
    ]
    with np.errstate(all="ignore"):
        (row,) = region.program(*blank)
    return np.all(row if row.dtype.kind == "b" else np.isfinite(row))


def _present_value(numbers: Mapping[Node, Cell], leaf: Node) -> Value:
    """What a step has yet to compute is taken for 1. The step checks again with the real value."""
    if leaf in numbers:
        return numbers[leaf].stored()
    return constant_value(leaf) if leaf.op is CONSTANT else np.ones((), leaf.dtype)


def _varies_by_row(leaf: Node, region: Graph) -> bool:
    return leaf.ndim == region.nodes[-1].ndim and len(leaf) > 1


def _patch(region: Graph) -> Patch:
    shape, deltas = region.nodes[-1].shape, _deltas(region)
    indices: Value = np.concatenate([delta.operands[1].ravel() for delta in deltas])
    # The deltas of a row that was looked up several times add up in the slot of its last lookup.
    slots = last_writers(indices, size=shape[0])
    counts = [delta.operands[1].size for delta in deltas]
    starts = dict(zip(deltas, accumulate(counts, initial=0), strict=False))

    def rows(leaf: Node) -> Value:
        if leaf in starts:
            values, own = leaf.operands
            places = select(slots, region=(span(starts[leaf], own.size),)).reshape(own.shape)
            return gather(scatter(values, places, shape=(indices.size, *shape[1:])), slots)
        return gather(leaf, indices) if _varies_by_row(leaf, region) else leaf

    return Patch(as_node(indices), as_node(*region.program(*map(rows, region.inputs))))
