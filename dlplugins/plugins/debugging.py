"""Ways to see inside a run: `NanWatch` and `watch`."""

from collections.abc import Sequence
from typing import Any

from dlplugins.core.errors import ArgumentError, NonFiniteError
from dlplugins.graph.arrays import copy_out
from dlplugins.graph.inspection import Inspected
from dlplugins.graph.node import Node
from dlplugins.graph.op import Dual
from dlplugins.graph.op_types import Hosted
from dlplugins.graph.spec import Named, Value
from dlplugins.plugins.differentiable import Output
from dlplugins.plugins.logs import requested_log
from dlplugins.plugins.training import Training
from dlplugins.runtime.diagnosis import kind_of_fault

_watched = requested_log("watch")


class NanWatch(Training):
    """Raises at the first operation that gives NaN, or that makes infinity from finite values.

    An infinity that was given, such as a mask, passes. Runs are interpreted.
    """

    @property
    def inspects(self) -> bool:
        return True

    def inspect_value(self, operation: Inspected, operands: Sequence[Value], value: Value) -> None:
        super().inspect_value(operation, operands, value)
        fault = kind_of_fault(value)
        if fault == "NaN" or (fault and not any(map(kind_of_fault, operands))):
            verb = "was given" if fault in map(kind_of_fault, operands) else "gave"
            raise NonFiniteError(f"An operation {verb} {fault}: {operation}")

    def inspect_delta(self, operation: Inspected, delta: Value) -> None:
        super().inspect_delta(operation, delta)
        if fault := kind_of_fault(delta):
            raise NonFiniteError(f"The derivative of an operation gave {fault}: {operation}")


def _log(x: Value, name: str, role: str) -> Value:
    _watched.info("%s %s: %s", name, role, copy_out(x))
    return x


class _Watch(Hosted):
    is_users = True

    def push(self, operands: object, tangents: Any, params: Named, out: Value) -> Dual:
        return out, self(tangents[0], name=params["name"], role="tangent")


_rules = [lambda delta, out, x, name, role: _watch(delta, name=name, role="delta")]
_watch: Hosted = _Watch("watch", _log, lambda x, name, role: x, _rules)


def watch(layer: Value, name: str) -> Output:
    """The same layer, which logs its value and its delta to `dlplugins.watch` at each run."""
    if not isinstance(layer, Node):
        raise ArgumentError(f"`watch` takes a layer, not {type(layer).__name__}.")
    return _watch(layer, name=str(name), role="value")
