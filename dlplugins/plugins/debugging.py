"""Ways to see inside a run: `NanWatch`, `watch` and `to_dot`."""

import html
from collections.abc import Sequence
from typing import Any

from dlplugins.core.errors import ArgumentError, NonFiniteError
from dlplugins.core.trees import flatten_tree
from dlplugins.graph.arrays import handed_out
from dlplugins.graph.inspection import Inspected
from dlplugins.graph.kinds import Hosted
from dlplugins.graph.node import Node
from dlplugins.graph.op import INPUT
from dlplugins.graph.program import flatten
from dlplugins.graph.spec import Spec, Value
from dlplugins.plugins.diagnosis import kind_of_fault
from dlplugins.plugins.logs import requested_log
from dlplugins.plugins.training import Training

_watched = requested_log("watch")


class NanWatch(Training):
    """Raises at the first operation that gives NaN, or that makes infinity from finite values.

    An infinity that was given, such as a mask, passes. Runs are interpreted.
    """

    @property
    def inspects(self) -> bool:
        return True

    def inspect_value(self, operation: Inspected, operands: Sequence[Any], value: Any) -> None:
        super().inspect_value(operation, operands, value)
        fault = kind_of_fault(value)
        if fault == "NaN" or (fault and not any(map(kind_of_fault, operands))):
            verb = "was given" if fault in map(kind_of_fault, operands) else "gave"
            raise NonFiniteError(f"An operation {verb} {fault}: {operation}")

    def inspect_delta(self, operation: Inspected, delta: Any) -> None:
        super().inspect_delta(operation, delta)
        if fault := kind_of_fault(delta):
            raise NonFiniteError(f"The derivative of an operation gave {fault}: {operation}")


def _log(x: Value, name: str, role: str) -> Value:
    _watched.info("%s %s: %s", name, role, handed_out(x))
    return x


class _Watch(Hosted):
    def push(
        self, operands: Any, tangents: Any, params: dict[str, Any], out: Value
    ) -> tuple[Value, Value]:
        return out, self(tangents[0], name=params["name"], role="tangent")


_watch: Hosted = _Watch(
    "watch",
    _log,
    lambda x, name, role: x,
    [lambda d, out, x, name, role: _watch(d, name=name, role="delta")],
)


def watch(layer: Any, name: str) -> Any:
    """The same layer, which logs its value and its delta to `dlplugins.watch` at each run."""
    if not isinstance(layer, Node):
        raise ArgumentError(f"`watch` takes a layer, not {type(layer).__name__}.")
    return _watch(layer, name=str(name), role="value")


def to_dot(layer: Any) -> str:
    """The graph of a layer, or of a tree of them, in Graphviz's DOT language."""
    roots = flatten_tree(layer)[0]
    if not all(isinstance(root, Node) for root in roots):
        raise ArgumentError(f"`to_dot` takes layers, not {layer!r}.")
    program, nodes, _ = flatten(roots)
    lines = ["digraph {", "  node [shape=box, style=rounded];"]
    for slot, (node, (op, operands, _, spec)) in enumerate(
        zip(nodes, program.instructions, strict=True)
    ):
        name = [node.name] if node.describe() else []  # type: ignore[attr-defined]
        parts = (
            name + [op.name] * (op is not INPUT or not name) + [str(spec)] * isinstance(spec, Spec)
        )
        style = ', style="rounded,filled"' * (op is INPUT and bool(name))
        lines.append(f'  n{slot} [label="{_label(parts)}"{style}];')
        lines += [f"  n{operand} -> n{slot};" for operand in operands]
    return "\n".join([*lines, "}"]) + "\n"


def _label(parts: Sequence[str]) -> str:
    """Graphviz reads both backslash escapes and HTML entities in a label."""
    escaped = (
        html.escape(part, quote=False).replace("\\", "\\\\").replace('"', '\\"') for part in parts
    )
    return "\\n".join(" ".join(part.splitlines()) for part in escaped)
