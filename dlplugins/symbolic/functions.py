"""Symbolic functions: ones that build layers, and can be compiled into ones on arrays."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from types import MethodType
from typing import Any

from dlplugins.core.errors import ArgumentError, SymbolicFormatError
from dlplugins.graph.cell import current
from dlplugins.ops import effects
from dlplugins.symbolic.compiled import CompiledFunction
from dlplugins.symbolic.recording import Recording
from dlplugins.symbolic.scanning import scan_function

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


def _updates_so_far() -> list[tuple[Any, Any]]:
    scope, recording = effects.scope.get(), current.get()
    steps = recording.steps if isinstance(recording, Recording) else []
    stepped = [(weight, step.loss) for step, _ in steps for weight in step.weights]
    return [*(scope.updates.items() if scope else ()), *stepped]


class Symbolic:
    def __init__(self, function: Callable[..., Any], contract: SymbolicFunction) -> None:
        if not callable(function):
            raise ArgumentError(f"`symbolic` takes something callable, not {function!r}.")
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self._contract = function, contract

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        contract = self._contract
        self._require("inputs", contract.input_format, (*arguments, *keywords.values()))
        before = (
            {tuple(map(id, update)) for update in _updates_so_far()}
            if contract.update_format
            else ()
        )
        returned = self.__wrapped__(*arguments, **keywords)
        self._require("output", contract.output_format, returned)
        if contract.update_format and effects.scope.get():
            made = [update for update in _updates_so_far() if tuple(map(id, update)) not in before]
            self._require("updates", contract.update_format, made)
        return returned

    def _require(self, what: str, predicate: Format, found: Any) -> None:
        if predicate is not None and not predicate(found):
            name = getattr(self, "__qualname__", repr(self.__wrapped__))
            expected = getattr(predicate, "__name__", repr(predicate))
            raise SymbolicFormatError(
                f"The {what} of `{name}` must be: {expected}. Found {found!r}."
            )

    def __get__(self, owner: object, owner_type: type | None = None) -> "Symbolic":
        return (
            self if owner is None else Symbolic(MethodType(self.__wrapped__, owner), self._contract)
        )

    def compile(
        self, *, fixed_args: Mapping[str, Any] | None = None, training: bool | None = None
    ) -> CompiledFunction:
        """Each `train()` in the body is a step. All else runs in inference mode, unless `training`."""
        return CompiledFunction(self, dict(fixed_args or {}), training)

    def scan(
        self,
        sequences: Any = None,
        outputs_info: Any = None,
        non_sequences: Any = None,
        n_steps: int | None = None,
        go_backwards: bool = False,
    ) -> Any:
        """Calls the function at each step, and stacks what it returns.

        It takes an item of each sequence, then each output that has a start in `outputs_info` as
        the last step left it, then the `non_sequences`. A variable that it updates is carried.
        """
        return scan_function(self, sequences, outputs_info, non_sequences, n_steps, go_backwards)
