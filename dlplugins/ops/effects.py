"""What a symbolic function does besides returning: it updates shared variables, and fires traces."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from dlplugins.core.errors import TracingError
from dlplugins.graph.arrays import copy_out
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_node, constant_node
from dlplugins.graph.op_types import Hosted, identity
from dlplugins.graph.program import Program
from dlplugins.graph.spec import Value


def _fire(token: Value, x: Value, action: Callable[[str, Value], None], name: str) -> Value:
    action(name, copy_out(x))
    return token


# Each takes the token that the one before it gave, which keeps them in order, and keeps them alive.
fire = Hosted("trace", _fire, lambda token, x, action, name: token)
fire.is_users = True


def first_token() -> Node:
    return constant_node(np.True_)


class Effects:
    """Those of a function's body, or of a scan's step or a cond's branch within it."""

    def __init__(self, token: Node, parent: "Effects | None" = None) -> None:
        self.start = self.token = token
        self.updates: dict[Any, Node] = {}
        self.sites: dict[object, int] = dict(parent.sites) if parent else {}
        """How often each call site has made a shared variable."""

    @property
    def fired(self) -> bool:
        return self.token is not self.start

    def update(self, variable: Any, value: Node) -> None:
        if variable in self.updates:
            raise TracingError(
                f"One call updates {variable.describe()} twice. Combine them into one `add_update`."
            )
        self.updates[variable] = value

    def absorb(self, inner: "Effects", results: Iterator[Value]) -> None:
        """Takes what a loop or a branch left of the variables in `inner`, and then of its token."""
        for variable in inner.updates:
            self.update(variable, as_node(next(results)))
        if inner.fired:
            self.token = as_node(next(results))
        self.sites = inner.sites


scope: ContextVar[Effects | None] = ContextVar("effects", default=None)


def without_traces(params: dict[str, Any]) -> dict[str, Any]:
    """For the copy of a loop or a branch that a derivative makes: only the original fires."""

    def silenced(program: Program) -> Program:
        instructions = tuple(
            (identity, slots[:1], (), spec)
            if op is fire
            else (op, slots, tuple(without_traces(dict(inner)).items()), spec)
            for op, slots, inner, spec in program.instructions
        )
        return Program(instructions, program.outputs)

    return {name: silenced(x) if isinstance(x, Program) else x for name, x in params.items()}
