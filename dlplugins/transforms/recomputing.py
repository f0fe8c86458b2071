"""`recompute`: trades time for memory, by running a forward pass again in the backward one."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from dlplugins.core.trees import flatten_tree, unflatten_tree
from dlplugins.graph.differentiation import carries_delta, linearize
from dlplugins.graph.node import Node, births
from dlplugins.graph.op import CONSTANT, Deltas, Flags, Linearized, Values, as_node
from dlplugins.graph.op_types import Composite, bundle, unbundled
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import Named, Parts, Spec, Value
from dlplugins.ops.bodies import in_context
from dlplugins.ops.modes import moving
from dlplugins.ops.ordering import after, behind_barrier

P = ParamSpec("P")
R = TypeVar("R")


class _Recomputed(Composite):
    """Its results are those of `body`, of whose inner values the forward pass keeps none."""

    def linearize(  # type: ignore[override]
        self, operands: Values, wanted: Flags, params: Named, out: Value | None
    ) -> Linearized[Parts]:
        body = params["body"]
        assert isinstance(body, Program)

        def pullback(deltas: Parts) -> Deltas:
            held = behind_barrier([*operands, *deltas.values()])
            seeds = dict(zip(deltas, held[len(operands) :], strict=True))
            _, pull = linearize(body, held[: len(operands)], wanted)
            found = pull([seeds.get(part) for part in range(len(body.outputs))])
            # Whichever delta is asked for first, all are then made, and the inner values let go.
            nodes = [each for each in found if isinstance(each, Node)]
            done = after(np.True_, *nodes)
            return [after(each, done) if isinstance(each, Node) else each for each in found]

        return self(*operands, **params) if out is None else out, pullback


def _results(*operands: Value, body: Program) -> Value:
    return bundle(*body(*operands))


recomputed = _Recomputed(_results, "recompute")


def recompute(f: Callable[P, R]) -> Callable[P, R]:
    """`f`, such as a model, whose inner values the backward pass computes again and does not keep.

    `f` is called once. Its values, derivatives, random draws and running statistics are unchanged.
    """

    @wraps(f, updated=())
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        start = next(births)
        leaves, structure = flatten_tree(f(*arguments, **keywords))
        new = [x for x in leaves if isinstance(x, Node) and x.operands and x.birth > start]
        made = dict(zip(map(id, new), _as_one_node(new, start), strict=True))
        result: R = unflatten_tree(structure, (made.get(id(leaf), leaf) for leaf in leaves))
        return result

    return call


def _as_one_node(roots: list[Node], start: int) -> list[Any]:
    def is_outside(node: Node) -> bool:
        return node.birth < start and node.op is not CONSTANT and isinstance(node.spec, Spec)

    if not any(carries_delta(root.spec) for root in roots):
        return roots
    inner = flatten(roots, is_known=is_outside).nodes
    statistics = [node for node in inner if node.op is moving and not is_outside(node)]
    graph = flatten([*roots, *(node.operands[2] for node in statistics)], is_known=is_outside)
    whole = in_context(recomputed, roots)(*graph.inputs, body=graph.program)
    parts = unbundled(whole, len(graph.program.outputs))
    # A step finds the statistics to move among its own nodes, so they are marked again outside.
    token: Value = as_node(np.True_)
    for node, observed in zip(statistics, parts[len(roots) :], strict=True):
        token = moving(token, node.operands[1], observed, **dict(node.params))
    return [after(part, token) if statistics else part for part in parts[: len(roots)]]
