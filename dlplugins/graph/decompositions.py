"""Gives the deltas of repeated decompositions of one matrix to a single call.

At tied values, only the deltas of the values and the vectors together tell whether a derivative
has been lost. From `eigvalsh(a)` beside `eigh(a)`, each alone would look sound.
"""

from collections.abc import Callable, Collection, Hashable
from typing import Any

from dlplugins.graph.op import INPUT, Deltas
from dlplugins.graph.program import Program
from dlplugins.graph.spec import Delta

# An instruction's slot, the slots that its pullback gives deltas to, and the pullback.
Tape = list[tuple[int, tuple[int, ...], Callable[[Delta], Deltas]]]


def with_calls_joined(tape: Tape, program: Program, sources: Collection[int]) -> Tape:
    instructions = program.instructions
    calls = [slot for slot, _, _ in tape if instructions[slot][0].values_part is not None]
    if len(calls) < 2:
        return tape
    numbers, groups = _value_numbers(program, sources), dict[Hashable, list[int]]()
    for slot in calls:
        op, (matrix,), _, _ = instructions[slot]
        groups.setdefault((op, numbers[matrix]), []).append(slot)
    for group in groups.values():
        if len(group) > 1:
            tape = _joined(tape, program, group)
    return tape


def _value_numbers(program: Program, sources: Collection[int]) -> list[int]:
    """For each slot, the first that has its value and its derivatives."""
    firsts: dict[Hashable, int] = {}
    numbers: list[int] = []
    for slot, (op, slots, params, spec) in enumerate(program.instructions):
        # A user's rule need not be linear in its delta, and a body may hold one.
        is_users = op.is_users or op.is_traced_for_shapes
        has_body = any(isinstance(each, Program) for _, each in params)
        is_unique = op is INPUT or slot in sources or is_users or has_body
        key = slot if is_unique else (op, tuple(numbers[each] for each in slots), params, spec)
        numbers.append(firsts.setdefault(key, slot))
    return numbers


def _joined(tape: Tape, program: Program, calls: list[int]) -> Tape:
    instructions = program.instructions
    picks = {slot: slots[0] for slot, slots, _ in tape if slots[0] in calls}
    values = ("part", instructions[calls[0]][0].values_part)
    vectors = [slot for slot in picks if values not in instructions[slot][2]]
    if not vectors:
        return tape
    main = picks[vectors[0]]
    # Calls with other parameters share the values, but may choose other vectors.
    moved = {slot for slot in vectors if instructions[picks[slot]][2] == instructions[main][2]}
    moved |= {slot for slot in picks if slot not in vectors and _weighs(program, slot, vectors)}
    pull_main = next(pull for slot, _, pull in tape if slot == main)
    joined: Tape = []
    for slot, slots, pull in tape:
        if slot == calls[0]:  # No use of any call comes earlier.
            joined.append((main, slots, pull_main))
        if slot != main:
            joined.append((slot, (main,) if slot in moved else slots, pull))
    return joined


def _weighs(program: Program, values: int, vectors: list[int]) -> bool:
    """Whether the values meet the vectors before they are reduced, as they are in a penalty."""
    shape = program.instructions[values][3].shape
    of_values, of_vectors = {values}, set(vectors)
    for slot, (_, slots, params, _) in enumerate(program.instructions):
        if not of_vectors.isdisjoint(slots):
            of_vectors.add(slot)
        if not of_values.isdisjoint(slots):
            named: dict[str, Any] = dict(params)
            is_reduction = "keepdims" in named and len(shape) - 1 in named.get("axes", ())
            if not (is_reduction and program.instructions[slots[0]][3].shape == shape):
                of_values.add(slot)
    return not of_values.isdisjoint(of_vectors)
