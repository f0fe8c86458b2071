"""Finds where a failed run went wrong, by interpreting it again and looking at every value."""

from contextlib import suppress

import numpy as np

from dlplugins.core.errors import BoundsError, NonFiniteError
from dlplugins.core.origins import describe_origin
from dlplugins.graph.differentiation import linearize
from dlplugins.graph.node import Node
from dlplugins.graph.op import INPUT, filled
from dlplugins.graph.program import Instruction, execute
from dlplugins.graph.spec import Value
from dlplugins.runtime.computation import Computation
from dlplugins.runtime.protocols import Values

UNCHANGED = "The step changed nothing."


def kind_of_fault(value: Value) -> str | None:
    whole = tuple(value.values()) if isinstance(value, dict) else value
    parts = whole if isinstance(whole, tuple) else (whole,)
    if any(np.isnan(part).any() for part in parts):
        return "NaN"
    return "infinity" if any(np.isinf(part).any() for part in parts) else None


def _at(node: Node) -> str:
    return f"\n  It was built at {describe_origin(node.origin)}" if node.origin else ""


def non_finite_value(computation: Computation, inputs: Values, roots: int) -> NonFiniteError | None:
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
        is_empty = any(not np.size(values[each]) for each in program.instructions[slot][1])
        verb = "of an empty batch is" if is_empty else "gave"
        return NonFiniteError(f"`{node.op.name}` {verb} {fault}. {UNCHANGED}{_at(node)}")
    position = [int(each) for each in np.argwhere(~np.isfinite(np.atleast_1d(values[slot])))[0]]
    subject = node.describe() or f"an input of shape {node.shape}"
    return NonFiniteError(
        f"`{consumer.op.name}` was given {subject}, which holds {fault} at {position}. "
        f"{UNCHANGED}{_at(consumer)}"
    )


def non_finite_delta(
    computation: Computation, inputs: Values, roots: int, weight: Node
) -> NonFiniteError | None:
    culprits: list[tuple[Node, str]] = []

    def observe(slot: int, delta: Value) -> None:
        if not culprits and (fault := kind_of_fault(delta)):
            culprits.append((computation.nodes[slot], fault))

    wanted = [leaf is weight for leaf in computation.inputs]
    _, pullback = linearize(computation.quiet_program(), inputs, wanted, observe)
    specs = computation.program.output_specs
    pullback([filled(spec, 1) if at < roots else None for at, spec in enumerate(specs)])
    if not culprits:
        return None
    node, fault = culprits[0]
    return NonFiniteError(
        f"The derivative of `{node.op.name}` gave {fault}, which reached {weight.describe()}. "
        f"{UNCHANGED}{_at(node)}"
    )


def locate(error: BoundsError, computation: Computation, inputs: Values) -> None:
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
