"""Shared variables: state that compiled functions read and update."""

import inspect
import itertools
from traceback import walk_stack
from typing import Any, NoReturn

import numpy as np

from dlplugins.core.errors import ArgumentError, DTypeError, ShapeError, TracingError
from dlplugins.core.origins import is_ours
from dlplugins.graph.cell import Cell, current, refuse_if_traced
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.op import INPUT, as_node
from dlplugins.graph.spec import Spec, Value, spec_of
from dlplugins.graph.state import storable
from dlplugins.ops import effects
from dlplugins.ops.elementwise import cast, require_both_parts
from dlplugins.symbolic.recording import Recording

_serial_numbers = itertools.count(1)


class SharedVariable(Node):
    """Use it as an array in a symbolic function. Each call sees its value as it is then."""

    source: Cell

    def __init__(self, initial_value: object, name: str | None = None) -> None:
        array = np.asarray(storable(initial_value, "a shared variable"))
        super().__init__(INPUT, (), (), spec_of(array))
        self.source, self.birth = Cell(array), -1
        self.name = name or f"shared{next(_serial_numbers)}"

    def get_value(self) -> Any:
        refuse_if_traced(f"read `{self.name}.get_value()`; the variable itself stays live")
        return self.source.copy_out()

    def set_value(self, value: object) -> None:
        """Keeps the shape and dtype. Floats are rounded to fit; nothing else may be lost."""
        given = storable(value, self.describe())
        _require_shape(self, spec_of(given))
        if np.iscomplexobj(given):
            require_both_parts(self.dtype)
        is_float = self.dtype.kind in "fc"
        is_castable = is_float or np.all(np.isfinite(given))
        stored = np.asarray(given).astype(self.dtype) if is_castable else None
        if stored is None or (not is_float and np.any(stored != given)):
            raise DTypeError(f"That value does not fit {self.describe()}, which is {self.dtype}.")
        self.source.write(stored)

    def describe(self) -> str:
        return f"the shared variable `{self.name}`"

    def _refuse_in_place(self, other: object) -> NoReturn:
        raise TracingError(
            "Changing a shared variable in place would only rebind its name. "
            "Write `add_update(variable, variable + x)`."
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = _refuse_in_place

    def __repr__(self) -> str:
        return f"<SharedVariable {self.name} {self.spec}>"


def _require_shape(held: Node, spec: Spec) -> None:
    if spec.shape != held.shape:
        raise ShapeError(f"The shape of {held.describe()} is {held.shape}, not {spec.shape}.")


def _fitted(held: Node, value: Node) -> Value:
    _require_shape(held, value.spec)
    if value.spec.weak:
        is_exact = np.result_type(value.dtype.type(0).item(), held.dtype) == held.dtype
    else:
        is_exact = np.can_cast(value.dtype, held.dtype, "safe")
    if not is_exact:
        raise DTypeError(
            f"Updating {held.describe()}, which is {held.dtype}, with {value.dtype} would lose "
            f"precision. Create it as {value.dtype}, or cast with `.astype`."
        )
    return cast(value, held.dtype)


def create_shared_variable(initial_value: Any, name: str | None = None) -> SharedVariable:
    """In a symbolic function, it makes one for each `compile()` and call site, at the first call."""
    recording, scope = current.get(), effects.scope.get()
    if not isinstance(recording, Recording) or scope is None:
        return SharedVariable(initial_value, name)
    if isinstance(initial_value, Node):
        initial_value = initial_value.ival
    callers = (frame for frame, _ in walk_stack(inspect.currentframe()))
    frames = itertools.takewhile(lambda frame: frame is not recording.frame, callers)
    site = tuple((frame.f_code, frame.f_lasti) for frame in frames if not is_ours(frame))
    scope.sites[site] = turn = scope.sites.get(site, 0) + 1
    if (site, turn) not in recording.variables:
        recording.variables[site, turn] = SharedVariable(initial_value, name)
    variable = recording.variables[site, turn]
    if variable.shape != np.shape(initial_value):
        raise ShapeError(
            f"The first call made {variable.describe()} with the shape {variable.shape}, and this "
            f"one asks for {np.shape(initial_value)}. Compile the function again for new state."
        )
    return variable


def current_scope(function: str) -> effects.Effects:
    scope = effects.scope.get()
    if scope is None:
        raise TracingError(
            f"`{function}` works only while a `@symbolic` function is being compiled. "
            "Call the function through its `.compile()`."
        )
    return scope


def add_update(variable: Node, value: object) -> None:
    """Gives a shared variable or a weight this value when the call ends, after any `train()` in it.

    Until then, it keeps its old one.
    """
    if not (
        isinstance(variable, SharedVariable) or (isinstance(variable, Node) and is_weight(variable))
    ):
        raise ArgumentError(f"`add_update` takes a shared variable or a weight, not {variable!r}.")
    current_scope("add_update").update(variable, as_node(_fitted(variable, as_node(value))))
