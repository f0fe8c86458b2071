"""Traces: values that a compiled function prints or records at every call."""

from collections.abc import Callable
from typing import TypeVar

from dlplugins.graph.op import as_node
from dlplugins.graph.spec import Value
from dlplugins.ops.effects import fire
from dlplugins.symbolic.shared import current_scope

T = TypeVar("T")

_recorded: dict[str, list[Value]] = {}


def _print(name: str, value: Value) -> None:
    print(f"{name}: {value}")


def _record(name: str, value: Value) -> None:
    _recorded.setdefault(name, []).append(value)


def _add(function: str, action: Callable[[str, Value], None], x: T, name: str) -> T:
    scope = current_scope(function)
    scope.token = as_node(fire(scope.token, as_node(x), action=action, name=str(name)))
    return x


def trace_print(x: T, name: str = "trace") -> T:
    """Prints `name: value` at every call, and at every step of a scan. Returns `x`."""
    return _add("trace_print", _print, x, name)


def trace(x: T, name: str = "trace") -> T:
    """Records the value for `get_traces` at every call, and at every step of a scan. Returns `x`."""
    return _add("trace", _record, x, name)


def get_traces(*, clear: bool = False) -> dict[str, list[Value]]:
    """Every value recorded, by name and oldest first. They are kept until `clear`."""
    traces = {name: list(values) for name, values in _recorded.items()}
    if clear:
        _recorded.clear()
    return traces
