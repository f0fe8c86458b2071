"""The operation behind `while_loop`. Its derivative is another, which undoes the turns in reverse."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dlplugins.core.errors import DerivativeError
from dlplugins.graph.node import Node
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
    input_node,
)
from dlplugins.graph.op_types import Composite, Hosted, bundle, unbundled
from dlplugins.graph.program import Program, flatten, operation_count
from dlplugins.graph.sizes import hint
from dlplugins.graph.spec import Bundle, Parts, Result, Spec, Value, parts_of
from dlplugins.ops.bodies import Pulled, Pushed, or_zeros, seed_for
from dlplugins.ops.branches import branch
from dlplugins.ops.effects import without_traces
from dlplugins.ops.indexing import gather, scatter_set
from dlplugins.ops.loops import varying_inputs

_WORK_BETWEEN_POLLS = 1 << 24
"""In elements computed: a few milliseconds."""
_WORK_OF_AN_OPERATION = 16
_MOST_TURNS_AROUND_LOOPS = 16


def _turns(*given: Value, body: Program) -> Result:
    carry, shared = list(given[: len(body.outputs)]), given[len(body.outputs) :]
    while carry[0]:
        carry = body(*carry, *shared)
    return tuple(carry)


def _carries(*specs: Spec, body: Program) -> Bundle:
    return Bundle(specs[: len(body.outputs)])


class _Repeat(Op):
    loops, differentiable = True, False
    infer, evaluate = staticmethod(_carries), staticmethod(_turns)


# The loop itself, for a backend that has one; and in Python, for one that has not.
repeat_op = _Repeat("repeat")
_hosted = Hosted("while_loop in Python", _turns, _carries)


class _While(Composite):
    """The operands are whether to go on, the count of turns so far, other carries, and shared values.

    `body` takes them all, and gives the next carries. It fails a check sooner than exceed `max_steps`.
    """

    def infer(self, *specs: Spec, **params: Any) -> Any:
        return _carries(*specs, body=params["body"])

    def linearize(  # type: ignore[override]
        self, operands: Values, wanted: Flags, params: dict[str, Any], out: Value | None
    ) -> Linearized[Parts]:
        if params["max_steps"] is None:
            return self(*operands, **params) if out is None else out, _refuse_reverse_mode
        return _linearize(operands, wanted, **params if out is None else without_traces(params))

    def push(
        self, operands: Sequence[Node], tangents: Tangents, params: dict[str, Any], out: Node
    ) -> Dual:
        """One loop, in which each tangent travels beside its value."""
        body = without_traces(params)["body"]
        count, is_given = len(body.outputs), [each is not None for each in tangents]
        step = Pushed(body, varying_inputs(body, is_given, count))
        seeds = {at: seed for at, seed in enumerate(step.seeds) if seed is not None}
        carried = [at for at in seeds if at < count]
        values: dict[Node, Value] = dict(zip(step.inputs, operands, strict=True))
        values |= {seed: or_zeros(tangents[at], seed.spec) for at, seed in seeds.items()}
        following = dict(zip(step.inputs, step.results, strict=False))
        following |= {seeds[at]: step.tangent(at) for at in carried}
        parts = repeated(values, following, params["max_steps"])
        return bundle(*parts[:count]), dict(zip(carried, parts[count:], strict=True))


def _in_python(*given: Value, body: Program, max_steps: int | None) -> Value:
    return _hosted(*given, body=body)


while_op = _While(_in_python, "while_loop")
while_op.loops = True


def repeated(
    values: Mapping[Node, Value], following: Mapping[Node, Value], max_steps: int | None
) -> list[Value]:
    """The last carries. `values` has each placeholder's first value, and `following` a carry's next."""
    roots = list(map(as_node, following.values()))
    used = flatten(roots, following, is_known=values.__contains__)
    whole = while_op(*map(values.__getitem__, used.inputs), body=used.program, max_steps=max_steps)
    return unbundled(whole, len(roots))


def _refuse_reverse_mode(deltas: Parts) -> Deltas:
    raise DerivativeError(
        "Reverse mode keeps the carry of each turn of a `while_loop`, and so needs its `max_steps`. "
        "Give one, or use forward mode or `stop_gradient`."
    )


def _linearize(operands: Values, wanted: Flags, body: Program, max_steps: int) -> Linearized[Parts]:
    """Only the carries are kept: the backward loop computes each turn again."""
    count = len(body.outputs)
    varying = varying_inputs(body, wanted, count)
    step = Pulled(without_traces({"body": body})["body"], varying)
    inputs, turn = step.inputs, step.inputs[1]
    carried = [at for at in range(count) if varying[at]]
    summed = [at for at in range(count, len(inputs)) if step.deltas[at] is not None]
    needed = set(flatten([step.delta(at) for at in carried + summed]).inputs)
    stacks = {
        x: input_node(Spec((max_steps, *x.shape), x.dtype)) for x in inputs[2:count] if x in needed
    }

    values = dict(zip(inputs, operands, strict=True))
    following = dict(zip(inputs, body(*inputs), strict=False))
    for node, stack in stacks.items():
        values[stack] = filled(stack.spec, 0)
        following[stack] = scatter_set(stack, node[None], turn[None], is_distinct=True)
    parts = repeated(values, following, max_steps)

    def pullback(deltas: Parts) -> Deltas:
        going, undone = input_node(inputs[0].spec), input_node(turn.spec)
        turns = input_node(turn.spec)
        seeds = {at: step.seeds[at] for at in carried}
        sums = {at: seed_for(inputs[at].spec) for at in summed}
        at_turn = turns - 1 - undone
        given: dict[Node, Value] = {inputs[0]: np.array(True), turn: at_turn}
        given |= {node: gather(stack, at_turn) for node, stack in stacks.items()}
        given |= {x: filled(x.spec, 0) for at, x in enumerate(step.seeds) if at not in seeds}
        backward = flatten([step.delta(at) for at in carried + summed])
        found = backward.program(*(given.get(x, x) for x in backward.inputs))

        start = values | dict(zip(stacks.values(), parts[count:], strict=True))
        start |= {going: parts[1] > 0, undone: np.array(0), turns: parts[1]}
        start |= {seed: or_zeros(deltas.get(at), seed.spec) for at, seed in seeds.items()}
        start |= {total: filled(total.spec, 0) for total in sums.values()}
        back: dict[Node, Value] = {going: at_turn > 0, undone: undone + 1}
        back |= dict(zip(seeds.values(), found, strict=False))
        back |= {x: x + more for x, more in zip(sums.values(), found[len(seeds) :], strict=True)}
        by_operand = dict(zip(carried + summed, repeated(start, back, max_steps)[2:], strict=True))
        return list(map(by_operand.get, range(len(operands))))

    return bundle(*parts[:count]), pullback


# Python raises a Ctrl-C that is pending as soon as native code calls it.
_poll = Hosted("poll", lambda going: going, lambda going: going)


def _turns_between_polls(body: Program) -> int:
    if any(op.loops for op, *_ in body.instructions) and operation_count(body) > 2 * len(body):
        return _MOST_TURNS_AROUND_LOOPS
    sizes = (part.size for *_, spec in body.instructions for part in parts_of(spec))
    return max(_WORK_BETWEEN_POLLS // sum(hint(size) + _WORK_OF_AN_OPERATION for size in sizes), 1)


@partial(Composite, name="native while_loop", listed=False)
def interruptible(*given: Value, body: Program, max_steps: int | None) -> Value:
    period = _turns_between_polls(body)
    if max_steps is None or max_steps > period:
        inputs = list(map(input_node, body.input_specs))
        going, *rest = map(as_node, body(*inputs))
        own = input_node(going.spec)
        sides = [[as_node(_poll(own))], [own]]
        (polled,) = unbundled(branch(rest[0] % period == 0, [going], [[own]] * 2, sides), 1)
        body = flatten([as_node(polled), *rest], inputs).program
    return repeat_op(*given, body=body)
