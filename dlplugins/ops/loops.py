"""The operation behind `scan`, the one loop. Its derivative is another scan, run the other way."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from dlplugins.graph.differentiation import active_slots, chosen_inputs
from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import Deltas, Dual, Flags, Linearized, Op, Tangents, Values, filled
from dlplugins.graph.op_types import bundle, pick, unbundled
from dlplugins.graph.program import Program, dependents, flatten
from dlplugins.graph.sizes import hint
from dlplugins.graph.spec import Bundle, Named, Parts, Result, Spec, Value
from dlplugins.ops.bodies import Pulled, Pushed, or_zeros, seed_for
from dlplugins.ops.effects import without_traces
from dlplugins.ops.indexing import scatter
from dlplugins.ops.products import contract
from dlplugins.ops.reductions import total
from dlplugins.ops.shapes import reshape

T = TypeVar("T")


class _Scan(Op):
    """The operands are carries, then sequences, then values that every step shares.

    `body` takes one step's worth of each, and gives the next carries, then outputs to be stacked.
    """

    loops = True

    def infer(self, *specs: Spec, body: Program, carries: int, length: int, **_: object) -> Bundle:
        stacked = [Spec((length, *each.shape), each.dtype) for each in body.output_specs[carries:]]
        return Bundle((*specs[:carries], *stacked))

    def evaluate(
        self, *given: Value, body: Program, carries: int, sequences: int, length: int, reverse: bool
    ) -> Result:
        carry, walked, shared = _sections(given, carries, sequences)
        stacked = [np.empty((length, *s.shape), s.dtype) for s in body.output_specs[carries:]]
        for step in range(length)[:: -1 if reverse else 1]:
            results = body(*carry, *(sequence[step] for sequence in walked), *shared)
            carry = results[:carries]
            for stack, result in zip(stacked, results[carries:], strict=True):
                stack[step] = result
        return (*carry, *stacked)

    def programs(self, specs: Sequence[Spec], params: Params) -> Iterable[tuple[Program, int]]:
        return [(dict(params)["body"], dict(params)["length"])]

    def linearize(
        self, operands: Values, wanted: Flags, params: dict[str, Any], out: Value | None
    ) -> Linearized[Parts]:
        return _linearize_scan(operands, wanted, params if out is None else without_traces(params))

    def push(
        self, operands: Sequence[Node], tangents: Tangents, params: dict[str, Any], out: Node
    ) -> Dual:
        """One scan, in which each tangent travels beside its value."""
        params = without_traces(params)
        body, carries, sequences = params["body"], params["carries"], params["sequences"]
        step = Pushed(body, varying_inputs(body, [each is not None for each in tangents], carries))
        pairs = list(zip(step.inputs, operands, step.seeds, tangents, strict=True))
        groups = [
            {node: value for node, value, _, _ in section}
            | {seed: or_zeros(given, seed.spec) for *_, seed, given in section if seed is not None}
            for section in _sections(pairs, carries, sequences)
        ]
        bound = groups[0] | groups[1] | groups[2]
        carried = [at for at in range(carries) if step.seeds[at] is not None]
        stacked = [at for at in range(carries, len(step.results)) if step.tangents[at] is not None]
        roots = [*step.results[:carries], *map(step.tangent, carried)]
        roots += [*step.results[carries:], *map(step.tangent, stacked)]
        changes: Named = {"body": flatten(roots, bound).program}
        changes |= {"carries": len(groups[0]), "sequences": len(groups[1])}
        parts = unbundled(self(*bound.values(), **params | changes), len(roots))
        lengths = carries, len(carried), len(step.results) - carries
        last, of_last, stacks, of_stacks = _sections(parts, *lengths)
        found = zip(carried + stacked, of_last + of_stacks, strict=True)
        return bundle(*last, *stacks), dict(found)


scan_op = _Scan("scan")


def _sections(items: Sequence[T], *lengths: int) -> list[list[T]]:
    """Consecutive runs of these lengths, then the rest."""
    return [list(items[start:end]) for start, end in pairwise([0, *accumulate(lengths), None])]


def varying_inputs(body: Program, wanted: Sequence[bool], carries: int) -> list[bool]:
    """A carry varies from the start if any step can make it vary."""
    varying = list(wanted)
    while True:
        active = active_slots(body, chosen_inputs(body, varying))
        reached = [varying[at] or active[body.outputs[at]] for at in range(carries)]
        if reached == varying[:carries]:
            return varying
        varying[:carries] = reached


def _linearize_scan(operands: Values, wanted: Flags, params: dict[str, Any]) -> Linearized[Parts]:
    body, carries, sequences = params["body"], params["carries"], params["sequences"]
    varying = varying_inputs(body, wanted, carries)
    step = Pulled(body, varying)
    inputs, results, seeds, input_deltas = step.inputs, step.results, step.seeds, step.deltas

    # The backward step carries the deltas of the carries, and running sums for shared values.
    moving = carries + sequences
    carried = [at for at in range(carries) if varying[at]]
    stacked = [at for at in range(carries, moving) if input_deltas[at] is not None]
    reached = [at for at in range(moving, len(inputs)) if input_deltas[at] is not None]
    shared = {at: _Sum(step.delta(at)) for at in reached}
    sums = {at: seed_for(inputs[at].spec) for at in shared if not shared[at].parts}
    kept = list(map(step.delta, carried))
    kept += [so_far + input_deltas[at] for at, so_far in sums.items()]
    wanted_stacks = list(map(step.delta, stacked))
    wanted_stacks += [part for each in shared.values() for part in each.parts]

    # What the backward step needs of the forward one is stacked, unless it is an operand already.
    _, needed = dependents(kept + wanted_stacks, [*seeds, *sums.values()])
    per_step, _ = dependents(needed, inputs[:moving])
    given = set(inputs[carries:])
    residuals = [node for node in needed if node in per_step and node not in given]
    out = scan_op(*operands, **params | {"body": flatten(results + residuals, inputs).program})

    def pullback(deltas: Parts) -> Deltas:
        carry = {seeds[at]: or_zeros(deltas.get(at), seeds[at].spec) for at in carried}
        carry |= {so_far: filled(so_far.spec, 0) for so_far in sums.values()}
        steps = {node: pick(out, part=len(results) + at) for at, node in enumerate(residuals)}
        steps |= dict(zip(inputs[carries:moving], operands[carries:moving], strict=True))
        steps |= {seeds[at]: delta for at, delta in deltas.items() if carries <= at < len(seeds)}
        fixed: dict[Node, Value] = {x: filled(x.spec, 0) for x in seeds[carries:] if x not in steps}
        fixed |= dict(zip(inputs[moving:], operands[moving:], strict=True))
        new_stacks = [node for node in dict.fromkeys(wanted_stacks) if node not in steps]
        used = set(flatten(kept + new_stacks, is_known=steps.__contains__).inputs)
        walked = {node: stack for node, stack in steps.items() if node in used}
        bound = carry | walked | {node: value for node, value in fixed.items() if node in used}
        changes = {"body": flatten(kept + new_stacks, bound).program, "carries": len(carry)}
        changes |= {"sequences": len(walked), "reverse": not params["reverse"]}
        back = scan_op(*bound.values(), **params | changes)
        parts = unbundled(back, len(kept) + len(new_stacks))
        stacks = steps | dict(zip(new_stacks, parts[len(kept) :], strict=True))
        found = dict(zip([*carried, *sums], parts, strict=False))
        found |= {at: stacks[node] for at, node in zip(stacked, wanted_stacks, strict=False)}
        found |= {at: each.over_steps(stacks) for at, each in shared.items() if each.parts}
        return [found.get(at) for at in range(len(operands))]

    return out, pullback


class _Sum:
    """A shared value's delta at one step. If it is a product, a sum or a scatter, its operands can
    be stacked, and all the steps then added as one large operation after the loop.
    """

    def __init__(self, delta: Node) -> None:
        self._shape = delta.shape
        self._node = delta.operands[0] if delta.op is reshape else delta
        op, operands = self._node.op, self._node.operands
        is_thin_product = (
            op is contract and hint(sum(x.size for x in operands) - 8 * delta.size) <= 0
        )
        self.parts = operands if op in (total, scatter) or is_thin_product else ()

    def over_steps(self, stacks: dict[Node, Value]) -> Value:
        operands, params = [stacks[part] for part in self.parts], dict(self._node.params)
        if self._node.op is total:
            axes = (0, *(axis + 1 for axis in params["axes"]))
            summed = total(*operands, axes=axes, keepdims=False)
        elif self._node.op is scatter:
            values, *indices = operands
            rank = max(each.ndim for each in indices)
            picks = (x.reshape(x.shape[0], *[1] * (rank - x.ndim), *x.shape[1:]) for x in indices)
            summed = scatter(values, *picks, **params)
        else:
            left, right, result = params["labels"]
            time = chr(max(map(ord, left + right + "t")) + 1)
            summed = contract(*operands, labels=(time + left, time + right, result))
        return reshape(summed, shape=self._shape)
