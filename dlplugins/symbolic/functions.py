"""Symbolic functions: ones that build layers, and can be compiled into ones on arrays."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from types import MethodType
from typing import Any

from dlplugins.core.errors import ArgumentError, SymbolicFormatError
from dlplugins.graph.cell import current
from dlplugins.graph.node import Node
from dlplugins.ops import effects
from dlplugins.symbolic.compiled import CompiledFunction
from dlplugins.symbolic.recording import Recording
from dlplugins.symbolic.scanning import scan

Format = Callable[[Any], object] | None


@dataclass(frozen=True)
class SymbolicFunction:
    """A decorator like `symbolic`, with predicates that each run of the body must satisfy.

    They are given the tuple of arguments, what was returned, and the list of updates. An update is
    a `(variable, value)` pair, or `(weight, loss)` for each weight that a `train()` steps.
    """

    input_format: Format = None
    output_format: Format = None
    update_format: Format = None

    def __call__(self, function: Any) -> Any:
        if not isinstance(function, type):
            return Symbolic(function, self)
        function.__call__ = Symbolic(function.__call__, self)  # type: ignore[method-assign]
        for name in ("compile", "scan"):
            setattr(function, name, property(attrgetter(f"__call__.{name}")))
        return function


def _updates_so_far() -> list[tuple[Node, object]]:
    scope, recording = effects.scope.get(), current.get()
    steps = recording.steps if isinstance(recording, Recording) else []
    stepped = [(weight, step.loss) for step, _ in steps for weight in step.weights]
    return [*(scope.updates.items() if scope else ()), *stepped]


class Symbolic:
    def __init__(self, function: Callable[..., object], contract: SymbolicFunction) -> None:
        if not callable(function):
            raise ArgumentError(f"`symbolic` takes something callable, not {function!r}.")
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self._contract = function, contract

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        contract = self._contract
        self._require("inputs", contract.input_format, (*arguments, *keywords.values()))
        earlier = _updates_so_far() if contract.update_format else ()
        before = {tuple(map(id, update)) for update in earlier}
        returned = self.__wrapped__(*arguments, **keywords)
        self._require("output", contract.output_format, returned)
        if contract.update_format and effects.scope.get():
            made = [update for update in _updates_so_far() if tuple(map(id, update)) not in before]
            self._require("updates", contract.update_format, made)
        return returned

    def _require(self, what: str, predicate: Format, found: object) -> None:
        if predicate is not None and not predicate(found):
            name = getattr(self, "__qualname__", repr(self.__wrapped__))
            expected = getattr(predicate, "__name__", repr(predicate))
            rule = f"The {what} of `{name}` must be: {expected}."
            raise SymbolicFormatError(f"{rule} Found {found!r}.")

    def __get__(self, owner: object, owner_type: type | None = None) -> "Symbolic":
        if owner is None:
            return self
        return Symbolic(MethodType(self.__wrapped__, owner), self._contract)

    def compile(
        self, *, fixed_args: Mapping[str, object] | None = None, training: bool | None = None
    ) -> CompiledFunction:
        """Each `train()` in the body is a step. All else runs in inference mode, unless `training`."""
        return CompiledFunction(self, dict(fixed_args or {}), training)

    scan = scan
