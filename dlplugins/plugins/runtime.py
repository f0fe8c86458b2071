"""The plugin under all the others: it keeps hyperparameters where compiled steps can read them."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from dlplugins.backends.cpu.backend import CpuBackend
from dlplugins.backends.interface import Backend
from dlplugins.core.context import Context
from dlplugins.core.hyperparameters import Incidental, Satisfies
from dlplugins.graph.arrays import read_only
from dlplugins.graph.cell import Cell, Setting, is_tracing, refuse_if_traced
from dlplugins.graph.inspection import Inspected
from dlplugins.graph.locking import Domain
from dlplugins.graph.spec import Value
from dlplugins.runtime.executor import Executor
from dlplugins.runtime.policy import Machine


class Knob:
    """A hyperparameter's value. A float is a live input of compiled code; all else is a setting."""

    def __init__(self, domain: Domain) -> None:
        self._held: Setting[object] = Setting(None, domain)

    def read(self) -> object:
        held = self._held.get()
        return held.read() if type(held) is Cell else held

    def write(self, name: str, value: object) -> None:
        refuse_if_traced(f"set `hp.{name}`")
        if type(value) is float and type(self._held.value) is Cell:
            self._held.value.write(value)
        elif type(value) is float:
            self._held.set(Cell(value, self._held.domain), f"`hp.{name}`")
        else:
            kept = read_only(value.copy()) if isinstance(value, np.ndarray) else value
            self._held.set(kept, f"`hp.{name}`")


# While a weight is updated: its context, and what its groups override there.
_Overriding = tuple[object, Mapping[str, Knob]]
overrides: ContextVar[_Overriding] = ContextVar("overrides", default=(None, {}))


class Runtime(Context):
    """Chooses the machine, and holds the seed."""

    machine: Incidental[Machine] = "auto"
    seed: Annotated[int, Satisfies("at least 0", lambda seed: seed >= 0)] | None = None

    def read_hyperparameter(self, name: str) -> object:
        context, knobs = overrides.get()
        knob = knobs[name] if context is self and name in knobs else self._values[name]
        return knob.read()

    def write_hyperparameter(self, name: str, value: object) -> None:
        self._values.setdefault(name, Knob(self.executor.domain)).write(name, value)
        if name == "seed":
            vars(self).pop("_rng", None)

    @property
    def inspects(self) -> bool:
        """Whether runs call `inspect_value` and `inspect_delta`. They are then interpreted."""
        return False

    def inspect_value(self, operation: Inspected, operands: Sequence[Value], value: Value) -> None:
        """Sees the result of each operation, while `inspects` is true."""

    def inspect_delta(self, operation: Inspected, delta: Value) -> None:
        """Sees each delta that an operation passes back, while `inspects` is true."""

    @property
    def rng(self) -> "np.random.Generator":
        """What initialises weights. It starts from `seed`."""
        refuse_if_traced("draw random numbers from `hp.rng`, as making a model does")
        return self._rng

    @cached_property
    def _rng(self) -> "np.random.Generator":
        return np.random.default_rng(self.seed)

    @cached_property
    def executor(self) -> Executor:
        """What runs this context's steps and predictions."""
        return self._new_executor()

    def _new_executor(self) -> Executor:
        backend = self._new_backend()
        domain = vars(self).setdefault("_domain", backend.domain or Domain())
        return Executor(domain, backend, lambda: self.machine, lambda: self.inspects)

    def _new_backend(self) -> Backend[Any]:
        return CpuBackend()

    def __setattr__(self, name: str, value: object) -> None:
        guard_attribute(self, name, "hp")
        super().__setattr__(name, value)


def guard_attribute(owner: object, name: str, title: str) -> None:
    """Refuses a write that tracing would make once, where the author means it for every step."""
    if is_tracing() and not hasattr(getattr(type(owner), name, None), "__set__"):
        refuse_if_traced(f"set `{title}.{name}`, which is not `State`")
