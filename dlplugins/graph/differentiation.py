"""Both modes of differentiation. On arrays they compute; on nodes they build the graph that does."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from dlplugins.core.errors import ShapeError
from dlplugins.graph.decompositions import Tape, with_calls_joined
from dlplugins.graph.inspection import inspecting
from dlplugins.graph.node import Node
from dlplugins.graph.op import (
    OPERATIONS,
    Deltas,
    Dual,
    Flags,
    Op,
    Values,
    as_node,
    filled,
    input_node,
    sum_of,
)
from dlplugins.graph.program import Instruction, Program, dependents, execute, flatten
from dlplugins.graph.spec import (
    Bundle,
    Delta,
    Named,
    Parts,
    Spec,
    Value,
    broadcast_shapes,
    parts_of,
)

T = TypeVar("T")
# Called with an instruction's slot and the delta that it passes to an operand.
DeltaObserver = Callable[[int, Value], None]
# Gives the value of a slot, where the graph has been built already and must not be built again.
Existing = Callable[[int], Node]
_Dual = tuple[Node, Any]


def carries_delta(spec: Spec | Bundle) -> bool:
    return isinstance(spec, Bundle) or spec.dtype.kind in "fc"


def chosen_inputs(program: Program, wanted: Sequence[T | None]) -> dict[int, T]:
    """By slot, the entries of `wanted` that are neither None nor False."""
    pairs = zip(program.input_slots, wanted, strict=True)
    return {slot: entry for slot, entry in pairs if entry is not None and entry is not False}


def active_slots(program: Program, sources: Collection[int]) -> list[bool]:
    """Which instructions vary smoothly with the slots in `sources`."""
    active: list[bool] = []
    for slot, (op, slots, _, spec) in enumerate(program.instructions):
        varies = slot in sources or (op.differentiable and any(map(active.__getitem__, slots)))
        active.append(varies and carries_delta(spec))
    return active


class Sweep:
    """A forward pass that keeps what the backward pass will need."""

    def __init__(
        self,
        program: Program,
        inputs: Values,
        sources: Collection[int],
        existing: Existing | None = None,
    ) -> None:
        self._program, self._sources = program, sources
        self._active = active = active_slots(program, sources)
        tape: Tape = []
        self._inspector = inspecting.get()

        def record(slot: int, instruction: Instruction, operands: list[Value]) -> Value:
            op, slots, params, spec = instruction
            value, wanted = existing(slot) if existing else None, [active[each] for each in slots]
            if active[slot] and op.differentiable and any(wanted):
                made, pull = op.linearize(operands, wanted, dict(params), value)
                tape.append((slot, slots, pull))
                return made if value is None else value
            return execute(op, operands, params, spec) if value is None else value

        given: Iterable[Value] = map(existing, program.input_slots) if existing else inputs
        self.values = program.walk(given, record)
        self.outputs = [self.values[slot] for slot in program.outputs]
        self._tape = with_calls_joined(tape, program, sources)

    def backward(
        self, output_deltas: Deltas, observe: DeltaObserver | None = None
    ) -> dict[int, Value]:
        """The deltas of the sources, by slot. One that nothing reaches is left out."""
        instructions, active = self._program.instructions, self._active
        deltas: dict[int, Any] = {}  # Each is what the operation in its slot takes.

        def accumulate(slot: int, delta: Delta) -> None:
            spec = instructions[slot][3]
            if isinstance(delta, dict):
                deltas[slot] = _merged(deltas.get(slot, {}), delta)
                return
            if delta.shape != spec.shape or delta.dtype != spec.dtype:
                delta = conform(delta, spec)
            deltas[slot] = deltas[slot] + delta if slot in deltas else delta

        for slot, delta in zip(self._program.outputs, output_deltas, strict=True):
            if delta is not None and active[slot]:
                accumulate(slot, delta)
        for slot, slots, pull in reversed(self._tape):
            if slot in deltas:
                if self._inspector:
                    self._inspector.enter(self._program, slot)
                own = deltas[slot] if slot in self._sources else deltas.pop(slot)
                for operand, delta in zip(slots, pull(own), strict=True):
                    if delta is not None and active[operand]:
                        accumulate(operand, delta)
                        if self._inspector:
                            self._inspector.delta(instructions[slot][0].name, delta)
                        if observe:
                            observe(slot, deltas[operand])
        return deltas


def linearize(
    program: Program, inputs: Values, wanted: Flags, observe: DeltaObserver | None = None
) -> tuple[list[Value], Callable[[Deltas], list[Value | None]]]:
    """The outputs, and a function from their deltas to those of the inputs. None means zero."""
    slots = program.input_slots
    sweep = Sweep(program, inputs, chosen_inputs(program, wanted))
    return sweep.outputs, lambda deltas: list(map(sweep.backward(deltas, observe).get, slots))


def push_forward(
    program: Program,
    inputs: Iterable[Node],
    seeds: Mapping[int, Value],
    existing: Existing | None = None,
) -> tuple[list[Node], list[Value | None]]:
    """The outputs and their tangents, in one pass. `seeds` are tangents to add, by slot."""
    specs = [spec for *_, spec in program.instructions]

    def seeded(slot: int, value: Node, tangent: Any = None) -> _Dual:
        tangent = sum_of(each for each in (tangent, seeds.get(slot)) if each is not None)
        return value, None if tangent is None else _stretched(tangent, specs[slot])

    def push(slot: int, instruction: Instruction, pairs: list[_Dual]) -> _Dual:
        op, _, params, spec = instruction
        operands, incoming = [value for value, _ in pairs], [tangent for _, tangent in pairs]
        value = existing(slot) if existing else Node(op, tuple(operands), params, spec)
        if not (op.differentiable and carries_delta(spec)) or all(x is None for x in incoming):
            return seeded(slot, value)
        pushed = op.push(operands, incoming, dict(params), value)
        made, tangent = pushed or _transposed(op, operands, incoming, dict(params), value)
        return seeded(slot, value if existing else as_node(made), tangent)

    slots = program.input_slots
    pairs = program.walk(map(seeded, slots, map(existing, slots) if existing else inputs), push)
    outputs = [pairs[slot] for slot in program.outputs]
    return [value for value, _ in outputs], [tangent for _, tangent in outputs]


def _transposed(
    op: Op, operands: Sequence[Node], tangents: Deltas, params: Named, out: Node
) -> Dual:
    """A pullback is linear, so its own pullback is the forward rule: no rule is written twice."""
    is_bundle, parts = isinstance(out.spec, Bundle), enumerate(parts_of(out.spec))
    seeds = {part: input_node(spec) for part, spec in parts if carries_delta(spec)}
    _, pull = op.linearize(operands, [each is not None for each in tangents], params, out)
    pulled = pull(seeds if is_bundle else seeds[0])
    pairs = [
        (as_node(conform(delta, operand.spec)), tangent)
        for delta, operand, tangent in zip(pulled, operands, tangents, strict=True)
        if delta is not None and tangent is not None
    ]
    deltas = [delta for delta, _ in pairs]
    _, fixed = dependents(deltas, seeds.values())
    program = flatten(deltas, [*seeds.values(), *fixed]).program
    zeros = [as_node(filled(seed.spec, 0)) for seed in seeds.values()]
    _, transpose = linearize(program, zeros + fixed, [True] * len(seeds) + [False] * len(fixed))
    found = zip(seeds, transpose([tangent for _, tangent in pairs]), strict=False)
    by_part = {part: tangent for part, tangent in found if tangent is not None}
    return out, by_part if is_bundle else by_part.get(0)


def _stretched(tangent: Delta, spec: Spec) -> Any:
    """A node with the spec of the value, or such a node for each part."""
    if isinstance(tangent, dict):
        return {part: _stretched(each, parts_of(spec)[part]) for part, each in tangent.items()}
    tangent = as_node(tangent)
    tangent = tangent if tangent.shape == spec.shape else np.broadcast_to(tangent, spec.shape)
    return tangent.astype(spec.dtype)


def _merged(left: Parts, right: Parts) -> Parts:
    return left | right | {part: left[part] + right[part] for part in left.keys() & right}


def conform(delta: Delta, spec: Spec) -> Value:
    """Undoes broadcasting and promotion, so that a delta has the spec of its one value."""
    assert not isinstance(delta, dict)
    if delta.shape != spec.shape:
        is_stacked = delta.shape[delta.ndim - len(spec.shape) :] == spec.shape
        shape = delta.shape if is_stacked else broadcast_shapes(delta.shape, spec.shape)
        if shape is None:
            raise ShapeError(
                f"A delta of shape {delta.shape} does not fit a value of {spec.shape}."
            )
        if shape != delta.shape:
            delta = OPERATIONS["broadcast_to"](delta, shape=shape)
        added = len(shape) - len(spec.shape)
        axes = (*range(added), *(at for at, n in enumerate(spec.shape, added) if n != shape[at]))
        if math.prod(shape) != spec.size or not spec.size:
            # Our sum, even on arrays: NumPy's own drifts along a long first axis.
            delta = OPERATIONS["sum"](delta, axes=axes, keepdims=False)
        delta = delta.reshape(spec.shape)
    if delta.dtype == spec.dtype:
        return delta
    return (delta if spec.dtype.kind == "c" else delta.real).astype(spec.dtype)
