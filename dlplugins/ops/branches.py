"""The operation behind `cond`. It stays a branch in native code, so that only one side runs."""

from collections.abc import Iterable, Sequence
from typing import Any

from dlplugins.graph.differentiation import carries_delta
from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import (
    Deltas,
    Dual,
    Flags,
    Linearized,
    Op,
    Tangents,
    Values,
    as_node,
    filled,
)
from dlplugins.graph.op_types import unbundled
from dlplugins.graph.program import Program, dependents, flatten
from dlplugins.graph.spec import Bundle, Parts, Result, Spec, Value, parts_of
from dlplugins.ops.bodies import Pulled, Pushed, each_or_zeros, in_context
from dlplugins.ops.effects import without_traces


class _Cond(Op):
    """The operands are the test, then the inputs that both branches take."""

    loops = True  # A branch may hold one.

    def infer(self, *specs: Spec, then: Program, otherwise: Program) -> Bundle:
        return Bundle(tuple(then.output_specs))

    def evaluate(self, test: Value, *operands: Value, then: Program, otherwise: Program) -> Result:
        return tuple((then if test else otherwise)(*operands))

    def programs(self, specs: Sequence[Spec], params: Params) -> Iterable[tuple[Program, int]]:
        return [(max((body for _, body in params), key=len), 1)]

    def linearize(
        self, operands: Values, wanted: Flags, params: dict[str, Any], out: Value | None
    ) -> Linearized[Parts]:
        test, *given = operands
        params = params if out is None else without_traces(params)
        sides = [Pulled(body, wanted[1:]) for body in params.values()]
        reached = [at for at in range(len(given)) if any(x.deltas[at] is not None for x in sides)]
        backward = [list(map(side.delta, reached)) for side in sides]
        # Each side also outputs what its backward pass needs, and zeros for the other's.
        residuals = [
            (side, node)
            for side, roots in zip(sides, backward, strict=True)
            for node in dependents(roots, side.seeds)[1]
            if node.operands and not node.spec.weak
        ]
        count = len(sides[0].results)
        forward = [
            side.results + [x if by is side else as_node(filled(x.spec, 0)) for by, x in residuals]
            for side in sides
        ]
        made = branch(test, given, [side.inputs for side in sides], forward)

        def pullback(deltas: Parts) -> Deltas:
            seeds = each_or_zeros(deltas, [seed.spec for seed in sides[0].seeds])
            kept = unbundled(made, count + len(residuals))[count:]
            inputs = [[*side.inputs, *side.seeds, *(x for _, x in residuals)] for side in sides]
            back = branch(test, [*given, *seeds, *kept], inputs, backward)
            found = dict(zip(reached, unbundled(back, len(reached)), strict=True))
            return [None, *map(found.get, range(len(given)))]

        return made, pullback

    def push(
        self, operands: Sequence[Node], tangents: Tangents, params: dict[str, Any], out: Node
    ) -> Dual:
        wanted = [each is not None for each in tangents[1:]]
        sides = [Pushed(body, wanted) for body in without_traces(params).values()]
        varying = [at for at, spec in enumerate(parts_of(out.spec)) if carries_delta(spec)]
        given = [*operands[1:], *(each for each in tangents[1:] if each is not None)]
        inputs = [side.inputs + [seed for seed in side.seeds if seed is not None] for side in sides]
        outputs = [side.results + [side.tangent(at) for at in varying] for side in sides]
        made = branch(operands[0], given, inputs, outputs)
        count = len(parts_of(out.spec))
        return made, dict(zip(varying, unbundled(made, count + len(varying))[count:], strict=True))


cond_op = _Cond("cond")


def branch(
    test: Value, operands: Values, inputs: Sequence[list[Node]], outputs: Sequence[list[Node]]
) -> Value:
    then, otherwise = (graph.program for graph in map(flatten, outputs, inputs))
    build = in_context(cond_op, outputs[0] + outputs[1])
    return build(test, *operands, then=then, otherwise=otherwise)
