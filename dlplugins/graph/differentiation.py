"""Reverse mode. On arrays it computes deltas; on nodes it builds the graph that does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dlplugins.graph.dispatch import IMPLEMENTATIONS
from dlplugins.graph.op import INPUT, Pullback
from dlplugins.graph.program import Program, execute
from dlplugins.graph.spec import Bundle, Spec, Value

# Called with an instruction's slot and the delta that it passes to an operand.
DeltaObserver = Callable[[int, Value], None]


def carries_delta(spec: Any) -> bool:
    return isinstance(spec, Bundle) or (spec.dtype.kind == "f" and not spec.weak)


def active_slots(program: Program, wanted: Sequence[bool]) -> list[bool]:
    """Which instructions vary smoothly with a wanted input."""
    given = iter(wanted)
    active: list[bool] = []
    for op, slots, _, spec in program.instructions:
        if op is INPUT:
            varies = next(given)
        else:
            varies = op.differentiable and any(map(active.__getitem__, slots))
        active.append(varies and carries_delta(spec))
    return active


def linearize(
    program: Program,
    inputs: Sequence[Value],
    wanted: Sequence[bool],
    observe: DeltaObserver | None = None,
) -> tuple[list[Value], Pullback]:
    """The outputs, and a function from their deltas to those of the inputs. None means zero."""
    instructions = program.instructions
    active = active_slots(program, wanted)
    values: list[Value] = []
    input_slots: list[int] = []
    tape: list[tuple[int, tuple[int, ...], Pullback]] = []
    for slot, (op, slots, params, spec) in enumerate(instructions):
        operands = [values[each] for each in slots]
        if op is INPUT:
            value = inputs[len(input_slots)]
            input_slots.append(slot)
        elif active[slot]:
            value, pull = op.linearize(operands, [active[each] for each in slots], dict(params))
            tape.append((slot, slots, pull))
        else:
            value = execute(op, operands, params, spec)
        values.append(value)

    def pullback(output_deltas: Sequence[Value]) -> list[Value]:
        deltas: dict[int, Value] = {}

        def accumulate(slot: int, delta: Value) -> None:
            delta = conform(delta, instructions[slot][3])
            deltas[slot] = _add(deltas[slot], delta) if slot in deltas else delta

        for slot, delta in zip(program.outputs, output_deltas, strict=True):
            if delta is not None and active[slot]:
                accumulate(slot, delta)
        for slot, slots, pull in reversed(tape):
            if slot in deltas:
                for operand, delta in zip(slots, pull(deltas.pop(slot)), strict=True):
                    if delta is not None and active[operand]:
                        accumulate(operand, delta)
                        if observe:
                            observe(slot, deltas[operand])
        return [deltas.get(slot) for slot in input_slots]

    return [values[slot] for slot in program.outputs], pullback


def _add(left: Value, right: Value) -> Value:
    """A bundle's delta is a dict, by the position of the part."""
    if isinstance(left, dict):
        return left | right | {part: left[part] + right[part] for part in left.keys() & right}
    return left + right


def conform(delta: Value, spec: Spec) -> Value:
    """Undoes broadcasting and promotion, so that a delta has the spec of its value."""
    if isinstance(delta, dict):
        return delta
    if delta.shape != spec.shape:
        shape = np.broadcast_shapes(delta.shape, spec.shape)
        if shape != delta.shape:
            delta = np.broadcast_to(delta, shape)
        added = len(shape) - len(spec.shape)
        axes = tuple(
            axis
            for axis, extent in enumerate(shape)
            if axis < added or spec.shape[axis - added] != extent
        )
        if axes:  # Our sum, even on arrays: NumPy's own drifts along a long first axis.
            delta = IMPLEMENTATIONS[np.sum](delta, axes).reshape(spec.shape)
    return delta if delta.dtype == spec.dtype else delta.astype(spec.dtype)
