"""Loops over blocks, for algorithms that keep their working set in cache.

They stand in for composites that have their own derivatives, and so have none.
"""

from collections.abc import Callable, Sequence

import numpy as np

from dlplugins.graph.node import Node
from dlplugins.graph.op import Op, Values, as_node, input_node
from dlplugins.graph.op_types import unbundled
from dlplugins.graph.program import Program, dependents, flatten
from dlplugins.graph.spec import Bundle, Result, Shape, Spec, Value, broadcast_shapes

Body = Callable[..., Sequence[Value]]


class _Map(Op):
    """The first `blocked` operands start with the axes of the grid. Every turn shares the rest."""

    loops, differentiable = True, False

    def infer(self, *specs: Spec, body: Program, grid: Shape, blocked: int) -> Bundle:
        return Bundle(tuple(Spec((*grid, *each.shape), each.dtype) for each in body.output_specs))

    def evaluate(self, *given: Value, body: Program, grid: Shape, blocked: int) -> Result:
        walked = [np.broadcast_to(x, (*grid, *x.shape[len(grid) :])) for x in given[:blocked]]
        stacks = [np.empty((*grid, *each.shape), each.dtype) for each in body.output_specs]
        for place in np.ndindex(grid):
            results = body(*(each[place] for each in walked), *given[blocked:])
            for stack, result in zip(stacks, results, strict=True):
                stack[place] = result
        return tuple(stacks)


class _Fold(Op):
    """The operands are the number of turns, carries, `blocked` sequences, and shared values."""

    loops, differentiable = True, False

    def infer(self, *specs: Spec, body: Program, blocked: int) -> Bundle:
        return Bundle(tuple(body.output_specs))

    def evaluate(self, count: Value, *given: Value, body: Program, blocked: int) -> Result:
        carry, rest = list(given[: len(body.outputs)]), given[len(body.outputs) :]
        for turn in range(int(count)):
            carry = body(*carry, *(each[turn] for each in rest[:blocked]), *rest[blocked:])
        return tuple(carry)


map_op, fold_op = _Map("map_blocks"), _Fold("fold_blocks")


def _traced(f: Body, specs: Sequence[Spec]) -> tuple[Program, list[Node]]:
    """The program of one turn, and the values from outside that it takes after its own."""
    inputs = list(map(input_node, specs))
    roots = list(map(as_node, f(*inputs)))
    _, shared = dependents(roots, inputs)
    return flatten(roots, inputs + shared).program, shared


def map_blocks(f: Body, blocks: Values, rank: int = 1) -> list[Value]:
    """Stacks the results of `f` at each position of the first `rank` axes, which broadcast.

    The turns may run at once, and what one makes on the way is private to its thread.
    """
    grid = broadcast_shapes(*(each.shape[:rank] for each in blocks))
    body, shared = _traced(f, [Spec(each.shape[rank:], each.dtype) for each in blocks])
    made = map_op(*blocks, *shared, body=body, grid=grid, blocked=len(blocks))
    return unbundled(made, len(body.outputs))


def fold_blocks(f: Body, carry: Values, blocks: Values, count: Value | int) -> list[Value]:
    """`carry = f(*carry, *block)` for each of the first `count` blocks, which must exist."""
    specs = [Spec(each.shape, each.dtype) for each in carry]
    body, shared = _traced(f, specs + [Spec(each.shape[1:], each.dtype) for each in blocks])
    made = fold_op(count, *carry, *blocks, *shared, body=body, blocked=len(blocks))
    return unbundled(made, len(carry))
