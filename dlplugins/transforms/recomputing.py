"""`recompute`: trades time for memory, by running a forward pass again in the backward one."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import ParamSpec, TypeVar

import numpy as np
from toolz import groupby

from dlplugins.core.trees import flatten_tree, unflatten_tree
from dlplugins.graph.differentiation import carries_delta, linearize
from dlplugins.graph.node import Node, births
from dlplugins.graph.op import Deltas, Flags, Linearized, Values, as_node
from dlplugins.graph.op_types import Composite, bundle, identity, pick, unbundled
from dlplugins.graph.program import Graph, Program, flatten
from dlplugins.graph.spec import Bundle, Named, Parts, Value
from dlplugins.ops.bodies import in_context, is_outside, maker
from dlplugins.ops.modes import moving
from dlplugins.ops.ordering import after, behind_barrier
from dlplugins.runtime.computation import Draw
from dlplugins.runtime.weight_views import CALLS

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
CALLS.add(recomputed)


def recompute(f: Callable[P, R]) -> Callable[P, R]:
    """`f`, such as a model, whose inner values the backward pass computes again and does not keep.

    `f` is called once. Its values, derivatives, random draws and running statistics are unchanged.
    """

    @wraps(f, updated=())
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        is_given = partial(is_outside, next(births))
        leaves, structure = flatten_tree(f(*arguments, **keywords))
        new = [x for x in leaves if isinstance(x, Node) and x.operands and not is_given(x)]
        has_deltas = any(carries_delta(root.spec) for root in new)
        made = _recomputing(new, is_given) if has_deltas else {}
        results = (made.get(leaf, leaf) if isinstance(leaf, Node) else leaf for leaf in leaves)
        result: R = unflatten_tree(structure, results)
        return result

    return call


def _recomputing(roots: Sequence[Node], is_given: Callable[[Node], bool]) -> dict[Node, Node]:
    """A stand-in for each root, which depends on just what the root does."""
    cones = {root: flatten([root], is_known=is_given) for root in roots}
    inner = {root: _inner_nodes(cone) for root, cone in cones.items()}
    pieces = _pieces(inner.values())
    needed = set(roots).union(*(_taken_by(piece) for piece in pieces))
    made: dict[Node, Node] = {}
    for piece in pieces:
        made |= _as_one_node(piece, [node for node in piece if node in needed], made, is_given)

    def stand_in(root: Node) -> Node:
        value = made[root]
        if len(pieces) > 1:  # Draws are numbered in the order that a walk of the graph meets them.
            given = [x for x in cones[root].inputs if x.operands or x.source is Draw]
            value = as_node(pick(bundle(*given, value), part=len(given)))
        result = maker(root)(identity, (value,), (), root.spec)
        skipped = (x for node in inner[root] if node.written_as for x in node.written_as[1])
        result.written_as = Node(identity, (root,), (), root.spec), (*inner[root], *skipped)
        result.derived_from = (root,)
        return result

    return {root: stand_in(root) for root in cones}


def _inner_nodes(graph: Graph) -> list[Node]:
    return [node for node, x in zip(graph.nodes, graph.program.instructions, strict=True) if x[1]]


def _pieces(cones: Iterable[list[Node]]) -> list[list[Node]]:
    """The nodes that serve the same results form a piece, which uses only those before it."""
    served: dict[Node, int] = {}  # A bit for each result.
    for number, cone in enumerate(cones):
        for node in cone:
            served[node] = served.get(node, 0) | 1 << number
    for node in served:
        if isinstance(node.operands[0].spec, Bundle):  # It cannot pass from piece to piece whole.
            served[node] = served[node.operands[0]]
    pieces = groupby(served.__getitem__, served)
    return [pieces[bits] for bits in sorted(pieces, key=int.bit_count, reverse=True)]


def _taken_by(piece: list[Node]) -> set[Node]:
    return {operand for node in piece for operand in node.operands}.difference(piece)


def _as_one_node(
    piece: list[Node], outputs: list[Node], made: dict[Node, Node], is_given: Callable[[Node], bool]
) -> dict[Node, Node]:
    statistics = [node for node in piece if node.op is moving]
    observed = [node.operands[2] for node in statistics]
    graph = flatten(outputs + observed, is_known=lambda node: node in made or is_given(node))
    operands = [made.get(node, node) for node in graph.inputs]
    whole = in_context(recomputed, outputs)(*operands, body=graph.program)
    parts = list(map(as_node, unbundled(whole, len(graph.program.outputs))))
    # A step finds the statistics to move among its own nodes, so they are marked again outside.
    # Plugins have seen each mark once, and so these do not go through `apply`.
    token = as_node(np.True_)
    for node, seen in zip(statistics, parts[len(outputs) :], strict=True):
        token = maker(node)(moving, (token, node.operands[1], seen), node.params, token.spec)
    pairs = zip(outputs, parts, strict=False)
    return {node: as_node(after(part, token)) if statistics else part for node, part in pairs}
