"""Rewrites a Program into primitives alone, with nothing computed twice or for no one.

An algebraic rewrite of one operation is a function in `_REWRITES`.
"""

import operator
from collections.abc import Callable, Container, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from dlplugins.compiler import complex_values
from dlplugins.compiler.pruning import pruned
from dlplugins.compiler.rearranging import rearranged
from dlplugins.core.errors import DLPluginsError
from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import (
    CONSTANT,
    SIZE,
    Op,
    as_node,
    constant_node,
    constant_value,
    filled,
    input_node,
)
from dlplugins.graph.op_types import (
    Composite,
    Elementwise,
    Hosted,
    Primitive,
    bundle,
    identity,
    pick,
)
from dlplugins.graph.program import Program, execute, flatten
from dlplugins.graph.sizes import hint, sizes_in
from dlplugins.graph.spec import Spec, Value, spec_of
from dlplugins.ops import elementwise, shapes
from dlplugins.ops.branches import cond_op
from dlplugins.ops.checks import check
from dlplugins.ops.indexing import scatter, scatter_add
from dlplugins.ops.modes import moving
from dlplugins.ops.ordering import checks_passed
from dlplugins.ops.products import contract
from dlplugins.ops.rounding import rounding_delta

_LARGEST_FOLDED = 4096
_LARGEST_UNROLLED_POWER = 4
_MOST_JOINED = 32
_ANCHOR = constant_node(0)

Substitutes = Mapping[Op, Callable[..., Composite | None]]
"""From an operation's operands and parameters, each may give a composite that suits the backend."""
_Rewrites = Mapping[Op, Callable[..., Value | None]]


def simplify(program: Program, substitutes: Substitutes | None = None) -> Program:
    """A complex input or output becomes a real one, with a last axis for its two parts."""
    inputs = [input_node(spec) for spec in program.input_specs]
    first = _Simplifier(substitutes or {}, _REWRITES, complex_values.KEPT_WHOLE)
    with np.errstate(all="ignore"):
        outputs = first.inline(program, inputs)
        if any(map(complex_values.is_involved, [*inputs, *first.made.values()])):
            program = complex_values.on_pairs(pruned(outputs, inputs), inputs)
            inputs = [input_node(spec) for spec in program.input_specs]
            outputs = _Simplifier(substitutes or {}, _REWRITES_OF_PARTS).inline(program, inputs)
    program = rearranged(outputs, inputs)
    # Rearranging may have made a call that has a substitute.
    for op, slots, params, _ in program.instructions:
        substitute = (substitutes or {}).get(op) if isinstance(op, Hosted) else None
        if substitute and substitute(*map(input_node, program.specs_at(slots)), **dict(params)):
            return simplify(program, substitutes)
    return program


def _repeated_number(node: Node) -> np.number | np.bool | None:
    """The one number that a constant holds throughout, if there is one."""
    if node.op is CONSTANT and all(extent == 1 for extent in dict(node.params)["stored"]):
        return np.frombuffer(dict(node.params)["data"], node.dtype)[0] if node.size else None
    return None


class _Simplifier:
    def __init__(
        self, substitutes: Substitutes, rewrites: _Rewrites, kept: Container[Op] = ()
    ) -> None:
        """The composites in `kept` are not inlined."""
        self._substitutes, self._rewrites, self._kept = substitutes, rewrites, kept
        self.made: dict[tuple[Op, tuple[int, ...], Params], Node] = {}

    def inline(self, program: Program, inputs: Sequence[Node]) -> list[Node]:
        nodes = program.walk(inputs, lambda _, at, given: self._node(at[0], tuple(given), *at[2:]))
        return [nodes[slot] for slot in program.outputs]

    def _node(self, op: Op, operands: tuple[Node, ...], params: Params, spec: Spec) -> Node:
        key = (op, tuple(map(id, operands)), params)
        if key not in self.made:
            self.made[key] = self._simplified(Node(op, operands, params, spec))
        return self.made[key]

    def _simplified(self, node: Node) -> Node:
        op, operands = node.op, node.operands
        if (isinstance(op, Composite) or op in self._substitutes) and op not in self._kept:
            specs = tuple(operand.spec for operand in operands)
            substitute = self._substitutes.get(op)
            better_op = substitute and substitute(*operands, **dict(node.params))
            if isinstance(inlined := better_op or op, Composite):
                return self.inline(inlined.body(specs, node.params), operands)[0]
        if op is CONSTANT or op is SIZE:
            return node
        if op is pick and operands[0].op is bundle:
            return operands[0].operands[int(dict(node.params)["part"])]
        if op is cond_op and operands[0].op is CONSTANT:
            taken = dict(node.params)["then" if constant_value(operands[0]) else "otherwise"]
            return Node(bundle, tuple(self.inline(taken, operands[1:])), (), node.spec)
        if op is shapes.positions and operands[0].op is not CONSTANT:
            anchor = self._node(CONSTANT, (), _ANCHOR.params, _ANCHOR.spec)
            return self._node(op, (anchor,), node.params, node.spec)
        rewrite = self._rewrites.get(op)
        better: Value | None = _folded(node)
        if better is None and rewrite:
            better = rewrite(node, *operands)
        if isinstance(better, Node) and better.spec == node.spec:
            program, _, made_before = flatten(
                [better], is_known=lambda each: each.birth < node.birth and each.op is not CONSTANT
            )
            return self.inline(program, made_before)[0]
        params = tuple(
            (name, simplify(value, self._substitutes) if isinstance(value, Program) else value)
            for name, value in node.params
        )
        return Node(node.op, operands, params, node.spec) if params else node


def _folded(node: Node) -> Node | None:
    is_pure = isinstance(node.op, Primitive) and not isinstance(node.op, Hosted)
    is_foldable = is_pure and node.op not in (check, checks_passed, shapes.positions)
    if not is_foldable or any(operand.op is not CONSTANT for operand in node.operands):
        return None
    numbers: list[Any] = [
        _repeated_number(x) if x.shape else constant_value(x) for x in node.operands
    ]
    try:
        if node.shape and all(number is not None for number in numbers):
            if isinstance(node.op, Elementwise):
                numbers = [node.op(*numbers, **dict(node.params))]
            if isinstance(node.op, Elementwise) or node.op in shapes.VIEWS:
                return as_node(filled(node.spec, numbers[0]))
        if any(sizes_in((node.params, node.spec, *(operand.spec for operand in node.operands)))):
            return None
        if node.size <= _LARGEST_FOLDED or node.op is shapes.broadcast:
            values = list(map(constant_value, node.operands))
            value = execute(node.op, values, node.params, node.spec)
            return constant_node(value) if spec_of(value) == node.spec else None
    except (DLPluginsError, ArithmeticError, ValueError):
        pass  # It fails again when it runs, and is reported then.
    return None


def _unguarded(node: Node, delta: Node, partial: Node) -> Value | None:
    """`chain` needs no guard if the delta is never zero, or the partial is always finite."""
    known_delta = _repeated_number(delta)
    data = dict(partial.params).get("data", b"")
    finite = partial.op is CONSTANT and np.isfinite(np.frombuffer(data, partial.dtype)).all()
    if finite or (known_delta is not None and known_delta != 0):
        return elementwise.multiply(delta, partial)
    return None


def _known_side(node: Node, test: Node, then: Node, otherwise: Node) -> Node | None:
    truth = _repeated_number(test)
    return None if truth is None else then if truth else otherwise


def _joined(node: Node) -> Value | None:
    """A sum of pieces among zeros that together fill an axis, as the delta of a split is."""
    terms: list[Node] = []
    pending = [node]
    while pending and len(terms) + len(pending) <= _MOST_JOINED:
        term = pending.pop()
        if term.spec != node.spec or term.op not in (elementwise.add, shapes.embed):
            return None
        pending += term.operands if term.op is elementwise.add else ()
        terms += [term] * (term.op is shapes.embed)
    terms.sort(key=lambda term: [hint(span.start) for span in dict(term.params)["region"]])
    pieces = [term.operands[0] for term in terms]
    regions = [dict(term.params)["region"] for term in terms]
    sizes = tuple(piece.shape for piece in pieces)
    for axis, extent in enumerate(() if pending else node.shape):
        fills = sum(piece.shape[axis] for piece in pieces) == extent
        others = {piece.shape[:axis] + piece.shape[axis + 1 :] for piece in pieces}
        if fills and len(others) == 1 and regions == shapes.part_regions(sizes, axis):
            return shapes.concatenate(*pieces, axis=axis)
    return None


def _added_in_place(node: Node, left: Node, right: Node) -> Value | None:
    """Several scatters are still summed apart, as they are where only their rows are updated."""
    for scattered, other in ((right, left), (left, right)):
        is_apart = other.op is scatter or (
            other.op is elementwise.add and any(each.op is scatter for each in other.operands)
        )
        if scattered.op is scatter and scattered.spec == other.spec and not is_apart:
            return scatter_add(other, *scattered.operands)
    return _joined(node)


def _without_unit(node: Node, left: Node, right: Node) -> Node | None:
    for factor, other in ((left, right), (right, left)):
        if _repeated_number(factor) == 1 and other.spec == node.spec:
            return other
    return None


def _power_by_products(node: Node, base: Node, exponent: Node) -> Value | None:
    number = _repeated_number(exponent)
    if number is None or base.spec != node.spec:
        return None
    if number == 0:
        return as_node(filled(node.spec._replace(weak=False), 1))
    if number == 0.5:
        return elementwise.sqrt(base)
    if number == -1 and node.dtype.kind == "f":
        return 1 / base
    is_unrolled = number in range(1, _LARGEST_UNROLLED_POWER + 1)
    return reduce(operator.mul, [base] * int(number)) if is_unrolled else None


def _is_zeros(node: Node) -> bool:
    return bool(node.shape) and _repeated_number(node) == 0


def _sum_of_parts(node: Node, left: Node, right: Node) -> Value | None:
    return (
        left
        if _is_zeros(right)
        else right
        if _is_zeros(left)
        else _added_in_place(node, left, right)
    )


# Each of these gives way to its first operand, where that has the node's spec.
_IDLE: list[Op] = [identity, moving, shapes.reshape, shapes.broadcast]
_IDLE += [elementwise.stop_gradient, elementwise.astype, rounding_delta]
_REWRITES: dict[Op, Callable[..., Value | None]] = {
    **dict.fromkeys(_IDLE, lambda node, x, *_: x),
    elementwise.add: _added_in_place,
    elementwise.chain: _unguarded,
    elementwise.where: _known_side,
    elementwise.multiply: _without_unit,
    elementwise.power: _power_by_products,
    **complex_values.REWRITES,
}
# A part that a complex value or its delta lacks is an array of zeros, on which no work is done.
_REWRITES_OF_PARTS: _Rewrites = _REWRITES | {
    elementwise.add: _sum_of_parts,
    elementwise.subtract: lambda node, left, right: left if _is_zeros(right) else None,
    contract: lambda node, a, b: (
        as_node(filled(node.spec, 0)) if _is_zeros(a) or _is_zeros(b) else None
    ),
}
