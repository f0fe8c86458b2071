"""Records what a model's own Python does with extents, which no graph shows.

For one call, whose graph is thrown away, `x.shape`, `x.size` and `len(x)` give stand-ins that note
each sum and each comparison. They are not a subclass of `int`, which a float would read unseen.
"""

import builtins
import math
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from dlplugins.core.origins import Origin, current_origin
from dlplugins.graph.cell import within
from dlplugins.graph.dispatch import IMPLEMENTATIONS
from dlplugins.graph.guards.packages import TRUST, Trust
from dlplugins.graph.node import Node
from dlplugins.graph.spans import taken
from dlplugins.graph.spec import PYTHON_NUMBERS
from dlplugins.onnx.deciding import Decisions
from dlplugins.ops import indexing, shapes


class Event(NamedTuple):
    """`action` on the results of earlier events. With no action, a number came from elsewhere."""

    action: Callable[..., object] | None
    operands: tuple[int, ...]
    result: Any
    origin: Origin | None


class Tape(list[Event]):
    def __init__(self) -> None:
        self.readers: set[CodeType] = set()
        self.decisions = Decisions()

    def note(self, action: Callable[..., object] | None, operands: Any, result: object) -> int:
        places = tuple(map(self._place, operands))
        self.append(Event(action, places, result, current_origin() if action else None))
        return len(self) - 1

    def _place(self, x: object) -> int:
        is_noted = isinstance(x, _Number) and x.tape is self
        return x.place if is_noted else self.note(None, (), _plain(x))  # type: ignore[attr-defined]

    def stand_in(self, action: Callable[..., object] | None, operands: Any, result: Any) -> Any:
        place = self.note(action, operands, result)
        kind = {int: _Whole, float: _Real}.get(type(result))
        return kind(result, self, place) if kind and action is not hash else result


_tape: ContextVar[Tape | None] = ContextVar("tape", default=None)


def _tape_for(caller: FrameType) -> Tape | None:
    """The framework's own use of an extent shows in the graph and its guards."""
    tape = _tape.get()
    if tape is None or TRUST[caller.f_globals.get("__name__")] not in (Trust.USER, Trust.LIBRARY):
        return None
    tape.readers.add(caller.f_code)
    return tape


def _plain(x: Any) -> Any:
    return x.value if isinstance(x, _Number) else x


def _lost(x: Any) -> Any:
    """The plain number, for the caller of one of its methods."""
    if isinstance(x, _Number):
        x.tape.decisions.note(x.value, sys._getframe(2))
    return _plain(x)


def _applied(action: Callable[..., object], operands: tuple[Any, ...], caller: FrameType) -> Any:
    values = [_plain(x) for x in operands]
    result, tape = action(*values), _tape_for(caller)
    if tape is None or not all(isinstance(x, int | float | np.number) for x in values):
        if tape is not None and not isinstance(result, Node):  # It has met an array, or a list.
            tape.decisions.note([x.value for x in operands if isinstance(x, _Number)], caller)
        return result
    return tape.stand_in(action, operands, result.item() if type(result) is np.int64 else result)


def _method(action: Callable[..., object], reflected: bool = False) -> Callable[..., Any]:
    order = -1 if reflected else 1
    return lambda *operands: _applied(action, operands[::order], sys._getframe(1))


_ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
_UFUNCS: dict[object, Callable[..., object]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
}


class _Number:
    def __init__(self, value: Any, tape: Tape, place: int) -> None:
        self.value, self.tape, self.place = value, tape, place

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(n, int)` holds."""
        return type(self.value)

    def __divmod__(self, other: object) -> tuple[object, ...]:
        both, caller = (operator.floordiv, operator.mod), sys._getframe(1)
        return tuple(_applied(action, (self, other), caller) for action in both)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kw: object) -> Any:
        if ufunc in _UFUNCS and method == "__call__" and not kw:
            return _applied(_UFUNCS[ufunc], inputs, sys._getframe(1))
        return getattr(ufunc, method)(*map(_lost, inputs), **kw)

    def __array__(self, dtype: Any = None, copy: object = None) -> np.ndarray:
        return np.array(_lost(self), dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "value"), name)

    def __int__(self) -> int:
        return int(_lost(self))

    def __float__(self) -> float:
        return float(_lost(self))

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)


for _name in _ARITHMETIC.split():
    setattr(_Number, f"__{_name}__", _method(getattr(operator, f"__{_name}__")))
    setattr(_Number, f"__r{_name}__", _method(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(_Number, f"__{_name}__", _method(getattr(operator, _name)))
for _action in (bool, hash, round, math.floor, math.ceil, math.trunc):
    setattr(_Number, f"__{_action.__name__}__", _method(_action))


class _Whole(_Number):
    __index__ = _Number.__int__


class _Real(_Number):
    def __int__(self) -> int:
        """The plain number is lost, but its formula is known from here on."""
        return int(_plain(_applied(math.trunc, (self,), sys._getframe(1))))


PYTHON_NUMBERS.update({_Whole: PYTHON_NUMBERS[int], _Real: PYTHON_NUMBERS[float]})


def _reading(read: Callable[..., Any], depth: int = 1) -> Callable[..., Any]:
    """The code that asked is `depth` frames up."""

    def watched(x: object, /, *rest: object, **keywords: object) -> Any:
        found = read(x, *rest, **keywords)
        if not issubclass(type(x), Node) or (tape := _tape_for(sys._getframe(depth))) is None:
            return found
        if isinstance(found, tuple):
            return tuple(tape.stand_in(None, (), n) for n in found)
        return tape.stand_in(None, (), found)

    return watched


def _slicing(extent: int, item: slice) -> range:
    """A slice is cut short at the end of its axis, which is a comparison too."""
    found = taken(extent, item)
    if (tape := _tape.get()) is not None and item != slice(None):
        tape.note(taken, (extent, item.start, item.stop, found.step), None)
    return found


_lock = threading.RLock()


@contextmanager
def _hooked() -> Iterator[None]:
    """Only the context that holds a tape can tell. Python's own `len` lets only an `int` out."""
    shape, size = (property(_reading(vars(Node)[name].fget)) for name in ("shape", "size"))
    hooks = [(Node, "shape", shape), (Node, "ishape", shape), (Node, "size", size)]
    slicers = [(module, "taken", _slicing) for module in (indexing, shapes)]
    changes: list[Any] = [*hooks, *slicers, (builtins, "len", _reading(len))]
    before = [(owner, name, vars(owner)[name]) for owner, name, _ in changes]
    functions: dict[object, Any] = {f: IMPLEMENTATIONS[f] for f in (np.shape, np.size)}
    try:
        IMPLEMENTATIONS.update({f: _reading(read, depth=3) for f, read in functions.items()})
        for change in changes:
            setattr(*change)
        yield
    finally:
        IMPLEMENTATIONS.update(functions)
        for change in before:
            setattr(*change)


def watch(call: Callable[[], object]) -> Tape:
    tape = Tape()
    with _lock, _hooked():
        tape.decisions.during(lambda: within(_tape, tape, call))
    return tape
