"""Finds where a failed run went wrong, by interpreting it again and looking at every value."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from dlplugins.core.errors import BoundsError, NonFiniteError
from dlplugins.core.origins import describe_origin
from dlplugins.graph.differentiation import linearize
from dlplugins.graph.node import Node
from dlplugins.graph.op import INPUT
from dlplugins.graph.program import Instruction, execute
from dlplugins.graph.spec import Value, filled
from dlplugins.runtime.computation import Computation

UNCHANGED = "The step changed nothing."


def _parts(value: Value) -> list[Value]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, tuple) else [value]


def kind_of_fault(value: Value) -> str | None:
    if any(np.isnan(part).any() for part in _parts(value)):
        return "NaN"
    return "infinity" if any(np.isinf(part).any() for part in _parts(value)) else None


def _at(node: Node) -> str:
    return f"\n  It was built at {describe_origin(node.origin)}" if node.origin else ""


def non_finite_value(
    computation: Computation, inputs: Sequence[Value], roots: int
) -> NonFiniteError | None:
    """Follows the fault back from the loss, since other infinities may be harmless masks."""
    program = computation.quiet_program()
    values = program.values(inputs)
    slot = next((slot for slot in program.outputs[:roots] if kind_of_fault(values[slot])), None)
    if slot is None:
        return None
    fault, user = kind_of_fault(values[slot]), slot
    while True:
        operands = program.instructions[slot][1]
        sources = [each for each in operands if kind_of_fault(values[each]) == fault]
        sources = sources or [each for each in operands if kind_of_fault(values[each])]
        if not sources:
            break
        user, slot = slot, sources[0]
        fault = kind_of_fault(values[slot])
    node, consumer = computation.nodes[slot], computation.nodes[user]
    if node.op is not INPUT:
        if any(not np.size(values[each]) for each in program.instructions[slot][1]):
            return NonFiniteError(
                f"`{node.op.name}` of an empty batch is {fault}. {UNCHANGED}{_at(node)}"
            )
        return NonFiniteError(f"`{node.op.name}` gave {fault}. {UNCHANGED}{_at(node)}")
    position = [int(each) for each in np.argwhere(~np.isfinite(np.atleast_1d(values[slot])))[0]]
    subject = node.describe() or f"an input of shape {node.shape}"
    return NonFiniteError(
        f"`{consumer.op.name}` was given {subject}, which holds {fault} at {position}. "
        f"{UNCHANGED}{_at(consumer)}"
    )


def non_finite_delta(
    computation: Computation, inputs: Sequence[Value], roots: int, weight: Node
) -> NonFiniteError | None:
    culprits: list[tuple[Node, str]] = []

    def observe(slot: int, delta: Value) -> None:
        if not culprits and (fault := kind_of_fault(delta)):
            culprits.append((computation.nodes[slot], fault))

    _, pullback = linearize(
        computation.quiet_program(),
        inputs,
        [leaf is weight for leaf in computation.inputs],
        observe,
    )
    specs = computation.program.output_specs
    pullback([filled(spec, 1) if at < roots else None for at, spec in enumerate(specs)])
    if not culprits:
        return None
    node, fault = culprits[0]
    return NonFiniteError(
        f"The derivative of `{node.op.name}` gave {fault}, which reached {weight.describe()}. "
        f"{UNCHANGED}{_at(node)}"
    )


def locate(error: BoundsError, computation: Computation, inputs: Sequence[Value]) -> None:
    """Adds the line that built the failing operation, which may be far from the line that ran it."""

    def run(slot: int, instruction: Instruction, operands: list[Value]) -> Value:
        op, _, params, spec = instruction
        try:
            return execute(op, operands, params, spec)
        except BoundsError:
            error.args = (f"{error}\n  It was given to `{op.name}`.{_at(computation.nodes[slot])}",)
            raise

    with suppress(BoundsError):
        computation.quiet_program().walk(inputs, run)
