"""`cond`: a branch that stays a branch in native code, so that only one side runs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dlplugins.core.errors import ShapeError
from dlplugins.core.trees import unflatten_tree
from dlplugins.graph.differentiation import carries_delta
from dlplugins.graph.kinds import promoted, unbundled
from dlplugins.graph.node import Node, Params, births
from dlplugins.graph.op import CONSTANT, Op, Pullback, as_node, as_value
from dlplugins.graph.program import Program, dependents, flatten
from dlplugins.graph.spec import BOOL, Bundle, Spec, Value, filled, spec_of
from dlplugins.ops.bodies import (
    Pulled,
    Pushed,
    in_context,
    or_zeros,
    traced_body,
    values_like,
    values_of,
)
from dlplugins.ops.effects import Effects, scope, without_traces
from dlplugins.ops.elementwise import cast


class _Cond(Op):
    """The operands are the test, then the inputs that both branches take."""

    loops = True  # A branch may hold one.

    def infer(self, *specs: Spec, **params: Any) -> Bundle:
        return Bundle(tuple(params["then"].output_specs))

    def evaluate(self, *operands: Value, **params: Any) -> tuple[Value, ...]:
        return tuple(params["then" if operands[0] else "otherwise"](*operands[1:]))

    def programs(self, specs: Sequence[Any], params: Params) -> Iterable[tuple[Program, int]]:
        return [(max((body for _, body in params), key=len), 1)]

    def linearize(
        self,
        operands: Sequence[Value],
        wanted: Sequence[bool],
        params: dict[str, Any],
        out: Value = None,
    ) -> tuple[Value, Pullback]:
        test, *given = operands
        params = params if out is None else without_traces(params)
        sides = [Pulled(body, wanted[1:]) for body in params.values()]
        reached = [
            at for at in range(len(given)) if any(side.deltas[at] is not None for side in sides)
        ]
        backward = [
            [as_node(or_zeros(side.deltas[at], side.inputs[at].spec)) for at in reached]
            for side in sides
        ]
        # Each side also outputs what its backward pass needs, and zeros for the other's.
        residuals = [
            (side, node)
            for side, roots in zip(sides, backward, strict=True)
            for node in dependents(roots, side.seeds)[1]
            if node.operands and not node.spec.weak
        ]
        count = len(sides[0].results)
        forward = [
            side.results
            + [
                node if owner is side else as_node(filled(node.spec, 0))
                for owner, node in residuals
            ]
            for side in sides
        ]
        made = _branch(test, given, [side.inputs for side in sides], forward)

        def pullback(deltas: dict[int, Value]) -> Sequence[Value]:
            seeds = [or_zeros(deltas.get(at), seed.spec) for at, seed in enumerate(sides[0].seeds)]
            kept = unbundled(made, count + len(residuals))[count:]
            inputs = [
                [*side.inputs, *side.seeds, *(node for _, node in residuals)] for side in sides
            ]
            back = _branch(test, [*given, *seeds, *kept], inputs, backward)
            found = dict(zip(reached, unbundled(back, len(reached)), strict=True))
            return [None, *map(found.get, range(len(given)))]

        return made, pullback

    def push(
        self,
        operands: Sequence[Node],
        tangents: Sequence[Value],
        params: dict[str, Any],
        out: Value,
    ) -> tuple[Value, Value]:
        sides = [
            Pushed(body, [each is not None for each in tangents[1:]])
            for body in without_traces(params).values()
        ]
        varying = [at for at, spec in enumerate(out.spec.parts) if carries_delta(spec)]
        made = _branch(
            operands[0],
            [*operands[1:], *(each for each in tangents[1:] if each is not None)],
            [side.inputs + [seed for seed in side.seeds if seed is not None] for side in sides],
            [side.results + [side.tangent(at) for at in varying] for side in sides],
        )
        count = len(out.spec.parts)
        return made, dict(zip(varying, unbundled(made, count + len(varying))[count:], strict=True))


cond_op = _Cond("cond")


def _branch(
    test: Value,
    operands: Sequence[Value],
    inputs: Sequence[list[Node]],
    outputs: Sequence[list[Node]],
) -> Value:
    then, otherwise = (
        flatten(roots, given).program for roots, given in zip(outputs, inputs, strict=True)
    )
    build = in_context(cond_op, outputs[0] + outputs[1])
    return build(test, *operands, then=then, otherwise=otherwise)


def _with_effects(sides: list[list[Node]], scopes: list[Effects]) -> Effects:
    """Makes each side also output what either one changes. Returns the effects of both."""
    both = Effects(scopes[0].start)
    for each in scopes:
        both.updates |= each.updates
        both.sites |= each.sites
        both.token = each.token if each.fired else both.token
    for side, each in zip(sides, scopes, strict=True):
        side[:0] = [
            *(each.updates.get(variable, variable) for variable in both.updates),
            *[each.token] * both.fired,
        ]
    return both


def cond(test: Any, then: Callable[..., Any], otherwise: Callable[..., Any], *operands: Any) -> Any:
    """`then(*operands) if test else otherwise(*operands)`, decided at each run.

    Both functions are traced now, and must return trees of the same structure and shapes. They may
    use weights and layers from outside. Only the chosen one is computed.
    """
    test = as_value(test)
    if spec_of(test).size != 1:
        raise ShapeError(
            f"cond needs a single test, not one of shape {spec_of(test).shape}. "
            "To choose for each element, use `np.where`."
        )
    start, outer = next(births), scope.get()
    scopes = [outer and Effects(outer.token, outer) for _ in range(2)]
    first, structure = values_of(traced_body(scopes[0], then, *operands))
    second = values_like(traced_body(scopes[1], otherwise, *operands), structure)
    if second is None:
        raise ShapeError("The branches of a cond must return alike, but their structures differ.")
    shapes = [[spec_of(each).shape for each in side] for side in (first, second)]
    if shapes[0] != shapes[1]:
        raise ShapeError(
            f"The branches of a cond must return alike, not {shapes[0]} and {shapes[1]}."
        )
    dtypes = [promoted(spec_of(a), spec_of(b)) for a, b in zip(first, second, strict=True)]
    sides = [
        [as_node(cast(x, dtype)) for x, dtype in zip(side, dtypes, strict=True)]
        for side in (first, second)
    ]
    if outer:
        either = _with_effects(sides, [each for each in scopes if each])

    def is_outside(node: Node) -> bool:
        # A stable form that skips a node from outside stays there, where `grad` can undo it.
        skipped = node.written_as[1] if node.written_as else ()
        birth = min(each.birth for each in (node, *skipped))
        return birth < start and node.op is not CONSTANT and isinstance(node.spec, Spec)

    shared = flatten(sides[0] + sides[1], is_known=is_outside).inputs
    made = _branch(cast(test, BOOL).reshape(()), shared, [shared, shared], sides)
    parts = iter(unbundled(made, len(sides[0])))
    if outer:
        outer.absorb(either, parts)
    return unflatten_tree(structure, parts)
