"""`scan`, the one loop construct. Its derivative is another scan, run the other way."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from dlplugins.core.errors import ShapeError
from dlplugins.core.trees import unflatten_tree
from dlplugins.graph.cell import within
from dlplugins.graph.differentiation import active_slots, chosen_inputs
from dlplugins.graph.kinds import bundle, pick, promoted, unbundled
from dlplugins.graph.node import Node, Params, births
from dlplugins.graph.op import Op, Pullback, as_node, input_node
from dlplugins.graph.program import Program, dependents, flatten, rebuilt
from dlplugins.graph.spec import INT64, Bundle, Spec, Value, filled, spec_of
from dlplugins.ops.bodies import (
    Pulled,
    Pushed,
    enclosing_steps,
    first_layer,
    in_context,
    or_zeros,
    placeholder,
    traced_body,
    values_like,
    values_of,
)
from dlplugins.ops.effects import Effects, scope, without_traces
from dlplugins.ops.elementwise import cast
from dlplugins.ops.products import contract
from dlplugins.ops.reductions import total
from dlplugins.ops.shapes import integers, reshape


class _Scan(Op):
    """The operands are carries, then sequences, then values that every step shares.

    `body` takes one step's worth of each, and gives the next carries, then outputs to be stacked.
    """

    loops = True

    def infer(self, *specs: Spec, **params: Any) -> Bundle:
        carries, outputs = params["carries"], params["body"].output_specs
        stacked = [Spec((params["length"], *each.shape), each.dtype) for each in outputs[carries:]]
        return Bundle((*specs[:carries], *stacked))

    def evaluate(self, *operands: Value, **params: Any) -> tuple[Value, ...]:
        body, carries, length = params["body"], params["carries"], params["length"]
        carry, sequences, shared = _sections(operands, carries, params["sequences"])
        stacked = [np.empty((length, *s.shape), s.dtype) for s in body.output_specs[carries:]]
        for step in range(length)[:: -1 if params["reverse"] else 1]:
            results = body(*carry, *(sequence[step] for sequence in sequences), *shared)
            carry = results[:carries]
            for stack, result in zip(stacked, results[carries:], strict=True):
                stack[step] = result
        return (*carry, *stacked)

    def programs(self, specs: Sequence[Any], params: Params) -> Iterable[tuple[Program, int]]:
        return [(dict(params)["body"], dict(params)["length"])]

    def linearize(
        self,
        operands: Sequence[Value],
        wanted: Sequence[bool],
        params: dict[str, Any],
        out: Value = None,
    ) -> tuple[Value, Pullback]:
        return _linearize_scan(
            operands, wanted, **(params if out is None else without_traces(params))
        )

    def push(
        self,
        operands: Sequence[Node],
        tangents: Sequence[Value],
        params: dict[str, Any],
        out: Value,
    ) -> tuple[Value, Value]:
        """One scan, in which each tangent travels beside its value."""
        params = without_traces(params)
        body, carries, sequences = params["body"], params["carries"], params["sequences"]
        step = Pushed(body, _varying_inputs(body, [each is not None for each in tangents], carries))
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
        changes = {
            "body": flatten(roots, bound).program,
            "carries": len(groups[0]),
            "sequences": len(groups[1]),
        }
        parts = unbundled(self(*bound.values(), **params | changes), len(roots))
        last, last_tangents, stacks, stack_tangents = _sections(
            parts, carries, len(carried), len(step.results) - carries
        )
        return bundle(*last, *stacks), dict(
            zip(carried + stacked, last_tangents + stack_tangents, strict=True)
        )


scan_op = _Scan("scan")


def _sections(items: Sequence[Any], *lengths: int) -> list[list[Any]]:
    """Consecutive runs of these lengths, then the rest."""
    sections, rest = [], list(items)
    for length in lengths:
        sections.append(rest[:length])
        rest = rest[length:]
    return [*sections, rest]


def _varying_inputs(body: Program, wanted: Sequence[bool], carries: int) -> list[bool]:
    """A carry varies from the start if any step can make it vary."""
    varying = list(wanted)
    while True:
        active = active_slots(body, chosen_inputs(body, varying))
        reached = [varying[at] or active[body.outputs[at]] for at in range(carries)]
        if reached == varying[:carries]:
            return varying
        varying[:carries] = reached


def _linearize_scan(
    operands: Sequence[Value],
    wanted: Sequence[bool],
    body: Program,
    carries: int,
    sequences: int,
    length: int,
    reverse: bool,
) -> tuple[Value, Pullback]:
    varying = _varying_inputs(body, wanted, carries)
    step = Pulled(body, varying)
    inputs, results, seeds, input_deltas = step.inputs, step.results, step.seeds, step.deltas

    # The backward step carries the deltas of the carries, and running sums for shared values.
    moving = carries + sequences
    carried = [at for at in range(carries) if varying[at]]
    stacked = [at for at in range(carries, moving) if input_deltas[at] is not None]
    shared = {
        at: _Sum(as_node(d)) for at, d in enumerate(input_deltas) if at >= moving and d is not None
    }
    sums = {
        at: input_node(inputs[at].spec._replace(weak=False))
        for at in shared
        if not shared[at].parts
    }
    kept = [as_node(or_zeros(input_deltas[at], inputs[at].spec)) for at in carried]
    kept += [so_far + input_deltas[at] for at, so_far in sums.items()]
    wanted_stacks = [as_node(input_deltas[at]) for at in stacked]
    wanted_stacks += [part for each in shared.values() for part in each.parts]

    # What the backward step needs of the forward one is stacked, unless it is an operand already.
    _, needed = dependents(kept + wanted_stacks, [*seeds, *sums.values()])
    per_step, _ = dependents(needed, inputs[:moving])
    given = set(inputs[carries:])
    residuals = [node for node in needed if node in per_step and node not in given]
    shape = {"carries": carries, "sequences": sequences, "length": length}
    out = scan_op(
        *operands, body=flatten(results + residuals, inputs).program, reverse=reverse, **shape
    )

    def pullback(deltas: dict[int, Value]) -> Sequence[Value]:
        carry = {seeds[at]: or_zeros(deltas.get(at), seeds[at].spec) for at in carried}
        carry |= {so_far: filled(so_far.spec, 0) for so_far in sums.values()}
        steps = {node: pick(out, part=len(results) + at) for at, node in enumerate(residuals)}
        steps |= dict(zip(inputs[carries:moving], operands[carries:moving], strict=True))
        steps |= {seeds[at]: delta for at, delta in deltas.items() if carries <= at < len(seeds)}
        fixed = {seed: filled(seed.spec, 0) for seed in seeds[carries:] if seed not in steps}
        fixed |= dict(zip(inputs[moving:], operands[moving:], strict=True))
        new_stacks = [node for node in dict.fromkeys(wanted_stacks) if node not in steps]
        used = set(flatten(kept + new_stacks, is_known=steps.__contains__).inputs)
        walked = {node: stack for node, stack in steps.items() if node in used}
        bound = carry | walked | {node: value for node, value in fixed.items() if node in used}
        back = scan_op(
            *bound.values(),
            body=flatten(kept + new_stacks, bound).program,
            reverse=not reverse,
            **shape | {"carries": len(carry), "sequences": len(walked)},
        )
        parts = unbundled(back, len(kept) + len(new_stacks))
        stacks = steps | dict(zip(new_stacks, parts[len(kept) :], strict=True))
        found = dict(zip([*carried, *sums], parts, strict=False))
        found |= {at: stacks[node] for at, node in zip(stacked, wanted_stacks, strict=False)}
        found |= {at: each.over_steps(stacks) for at, each in shared.items() if each.parts}
        return [found.get(at) for at in range(len(operands))]

    return out, pullback


class _Sum:
    """A shared value's delta at one step. If it is a product or a sum, its operands can be stacked,
    and all the steps then added as one large product or sum after the loop.
    """

    def __init__(self, delta: Node) -> None:
        self._shape = delta.shape
        self._node = delta.operands[0] if delta.op is reshape else delta
        is_worthwhile = self._node.op is total or (
            self._node.op is contract and sum(x.size for x in self._node.operands) <= 8 * delta.size
        )
        self.parts = self._node.operands if is_worthwhile else ()

    def over_steps(self, stacks: dict[Node, Value]) -> Value:
        operands, params = [stacks[part] for part in self.parts], dict(self._node.params)
        if self._node.op is total:
            summed = total(
                *operands, axes=(0, *(axis + 1 for axis in params["axes"])), keepdims=False
            )
        else:
            left, right, result = params["labels"]
            time = chr(max(map(ord, left + right + "t")) + 1)
            summed = contract(*operands, labels=(time + left, time + right, result))
        return reshape(summed, shape=self._shape)


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` along the first axis of `xs`, and stacks each `y`.

    Returns the last carry and the stack. `carry`, `xs` and `y` may be trees, and `f` may use
    weights from outside. `f` is traced, not called at each step. With no `xs`, give `length`.
    """
    starts, carry_structure = values_of(carry)
    sequences, sequence_structure = values_of(xs)
    steps = _common_length(sequences, length)
    like, counter = first_layer(starts + sequences), input_node(Spec((), INT64))
    items = [placeholder(Spec(each.shape[1:], each.dtype), like) for each in sequences]

    outer, since = scope.get(), next(births)
    for item, sequence in zip([*items, counter], [*sequences, np.zeros(1, int)], strict=True):
        item.at_first = partial(_item, sequence, -1 if reverse else 0)

    def step(
        specs: Iterable[Spec], inner: Effects | None
    ) -> tuple[list[Node], list[Value], list[Value], Any]:
        held = [placeholder(spec, like) for spec in specs]
        for node, start in zip(held, starts, strict=True):
            node.at_first = partial(as_node, start)
        given = unflatten_tree(carry_structure, held), unflatten_tree(sequence_structure, items)
        steps = (*enclosing_steps.get(), counter)
        pair = within(enclosing_steps, steps, traced_body, inner, f, *given)
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise ShapeError(
                "The function of a scan must return a pair: `carry, y`. `y` may be None."
            )
        following = values_like(pair[0], carry_structure)
        if following is None:
            raise ShapeError("The function of a scan must return a carry of the structure it took.")
        return held, following, *values_of(pair[1])

    # A carry takes the dtype that the steps promote it to, so that `0` can start a float sum.
    specs = [spec_of(start) for start in starts]
    while True:
        inner = outer and Effects(input_node(outer.token.spec), outer)
        held, following, outputs, output_structure = step(specs, inner)
        settled = [
            _carried(spec, spec_of(each)) for spec, each in zip(specs, following, strict=True)
        ]
        if settled == specs:
            break
        specs = settled

    following = [cast(each, spec.dtype) for each, spec in zip(following, specs, strict=True)]
    roots = [as_node(cast(each, spec_of(each).dtype)) for each in following + outputs]
    starts = [cast(start, spec.dtype) for start, spec in zip(starts, specs, strict=True)]
    if outer and inner:
        # Each variable that the step updates is one more carry, and so is the order of its traces.
        stand_ins = {variable: input_node(variable.spec) for variable in inner.updates}
        changed = [*inner.updates.values(), *[inner.token] * inner.fired]
        copies = rebuilt(changed + roots, stand_ins, since)
        roots = [copies.get(node, node) for node in changed + roots]
        held = [*stand_ins.values(), *[inner.start] * inner.fired, *held]
        starts = [*stand_ins, *[outer.token] * inner.fired, *starts]
    if any(node is counter for node in flatten(roots, held + items).inputs):
        items.append(counter)
        sequences.append(np.arange(steps))
    _, shared = dependents(roots, held + items)
    out = in_context(scan_op, roots)(
        *starts,
        *sequences,
        *shared,
        body=flatten(roots, held + items + shared).program,
        reverse=bool(reverse),
        carries=len(held),
        sequences=len(items),
        length=steps,
    )
    parts = iter(unbundled(out, len(roots)))
    if outer and inner:
        outer.absorb(inner, parts)
    return unflatten_tree(carry_structure, parts), unflatten_tree(output_structure, parts)


def _item(sequence: Value, at: int) -> Node:
    return as_node(sequence[at])


def _carried(before: Spec, after: Spec) -> Spec:
    if before.shape != after.shape:
        raise ShapeError(
            f"A scan's carry must keep its shape: {before.shape} became {after.shape}."
        )
    return Spec(before.shape, promoted(before, after))


def _common_length(sequences: Sequence[Value], length: int | None) -> int:
    shapes = [spec_of(sequence).shape for sequence in sequences]
    lengths = {shape[:1] for shape in shapes} | (
        set() if length is None else {integers([length], "`length`")}
    )
    if len(lengths) != 1 or min(lengths) < (0,):
        raise ShapeError(
            f"A scan needs one length, from the first axis of `xs` or from `length`, but got "
            f"the shapes {shapes} and length={length}."
        )
    return int(lengths.pop()[0])
