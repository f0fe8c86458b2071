"""The plain arrays that a model computes with, and how to replace one where it is kept."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, NoneType
from typing import Any, NamedTuple

import numpy as np

from dlplugins.core.trees import assemble, children

_INERT = {str, bytes, int, float, bool, NoneType, list, tuple, dict, set}
_DEEPEST = 4


class Buffer(NamedTuple):
    holder: Any
    key: object
    binding: Any = None
    """The closure cell, function or partial that it lies in, which other models may hold too."""


@dataclass
class _Place:
    """A holder of one item, whatever its key."""

    get: Callable[[], object]
    set: Callable[[object], None]
    unset: Callable[[], None] = lambda: None

    def __getitem__(self, key: object) -> object:
        return self.get()

    def __setitem__(self, key: object, value: object) -> None:
        self.set(value)

    def __delitem__(self, key: object) -> None:
        self.unset()


def in_closure(cell: CellType) -> Buffer:
    uses = (partial(use, cell, "cell_contents") for use in (getattr, setattr, delattr))
    return Buffer(_Place(*uses), None, cell)


def in_defaults(function: FunctionType, name: str) -> Buffer:
    if name in (function.__kwdefaults__ or ()):
        return Buffer(function.__kwdefaults__, name, function)
    code = function.__code__
    uses = (partial(use, function, "__defaults__") for use in (getattr, setattr))
    at = code.co_varnames.index(name) - code.co_argcount + len(function.__defaults__ or ())
    return _item(Buffer(_Place(*uses), None, function), at)


def in_arguments(function: Any) -> Buffer:
    """The positional ones of a `partial`."""

    def bind(arguments: object) -> None:
        function.__setstate__((function.func, arguments, function.keywords, vars(function)))

    return Buffer(_Place(lambda: function.args, bind), None, function)


def _item(place: Buffer, key: object) -> Buffer:
    """To replace it is to replace its container, which others may hold too."""

    def items() -> dict[object, object]:
        return dict(children(place.holder[place.key]) or {})

    def replace(value: object) -> None:
        new, kind = items() | {key: value}, type(place.holder[place.key])
        place.holder[place.key] = assemble(kind, new, [*new.values()])

    return Buffer(_Place(lambda: _at(place.holder[place.key], key), replace), None, place.binding)


def _at(container: Any, key: object) -> object:
    is_named = isinstance(container, tuple) and isinstance(key, str)
    return getattr(container, str(key)) if is_named else container[key]


def buffers_in(path: str, place: Buffer) -> Iterator[tuple[str, Buffer]]:
    value = place.holder[place.key]
    if type(value) is np.ndarray or isinstance(value, np.generic):
        yield from [(path, place)] * (value.dtype.kind in "fiubc")
    elif (type(value) in (list, dict) or isinstance(value, tuple)) and not is_inert(value):
        for key in children(value) or ():
            yield from buffers_in(f"{path}.{key}", _item(place, key))


def is_inert(container: object) -> bool:
    """Whether it holds only text and numbers, as a vocabulary does. It is quick on a large one."""
    level = [container]
    for _ in range(_DEEPEST):
        if not set(map(type, level)) <= _INERT:
            break
        if not (level := gc.get_referents(*level)):
            return True
    return False
