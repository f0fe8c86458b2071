"""Gives a model's deep copy functions of its own. Python would share them, and all that they hold."""

from collections import deque
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from types import CellType, FunctionType
from typing import Any

from toolz import valfilter, valmap

from dlplugins.core.copying import Memo
from dlplugins.core.errors import UnsupportedError
from dlplugins.core.trees import assemble
from dlplugins.graph.guards.accesses import variables_of
from dlplugins.nn.buffers import Buffer, buffers_in
from dlplugins.nn.members import is_constant
from dlplugins.nn.ownership import UNLISTED, Search

Twins = dict[int, FunctionType]
"""The copy of each function, by the identity of its original."""


def copy_model(model: Any, memo: Memo, copy_attributes: Callable[[Memo], Any]) -> Any:
    search = Search(model)
    parts = {id(part): path for path, part in search.everything(model.path_members())}
    intended = {key for key in parts if id(memo.get(key)) == key}
    twins: Twins = {}
    to_fill = [_start_copy(each, memo, twins) for each in search.functions if id(each) not in memo]
    twin = copy_attributes(memo)
    twin.model_notes.originals.add([model])
    for fill in to_fill:
        fill()
    for key, made in list(memo.items()) if twins else ():
        if key not in (id(made), id(memo)):
            _substitute(made, twins)
    for path, part in Search(twin).everything(twin.path_members()):
        is_shared = id(part) in parts and id(part) not in intended
        if UNLISTED in path or (is_shared and not (is_constant(part) or isinstance(part, Buffer))):
            name = part.describe() if hasattr(part, "describe") else f"a {type(part).__name__}"
            raise UnsupportedError(
                f"A copy of this {type(model).__name__} would share {name} with the original, which "
                "reaches it through a global variable, a class or a set. Keep it in an attribute."
            )
    return twin


def _substitute(made: Any, twins: Twins) -> None:
    """Since Python 3.14, `deepcopy` gives a function back without looking in its memo."""

    def swapped(value: Any) -> object:
        if isinstance(value, tuple) and any(swapped(each) is not each for each in value):
            return assemble(type(value), (), map(swapped, value))
        return twins.get(id(value), value)

    for name in getattr(type(made), "__slots__", ()):
        if id(getattr(made, name, None)) in twins:
            object.__setattr__(made, name, twins[id(getattr(made, name))])
    if isinstance(made, list | deque):
        for at, each in enumerate(list(made)):
            made[at] = swapped(each)
    elif isinstance(made, CellType):
        made.cell_contents = swapped(made.cell_contents)
    elif issubclass(type(made), partial):
        made.__setstate__((*map(swapped, (made.func, made.args)), made.keywords, vars(made)))
    for items in (made, getattr(made, "__dict__", None)):
        if isinstance(items, dict):
            items.update({key: swapped(each) for key, each in items.items()})


def _holds_parts(value: object) -> bool:
    is_buffer = any(buffers_in("", Buffer([value], 0)))
    return is_buffer or next(Search().everything({"": value}), None) is not None


def with_cells(function: FunctionType, cells: Iterable[CellType]) -> FunctionType:
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, None, (*cells,))
    twin.__qualname__, twin.__module__ = function.__qualname__, function.__module__
    return twin


def _start_copy(function: FunctionType, memo: Memo, twins: Twins) -> Callable[[], None]:
    """Puts a copy in `memo`, and returns what completes it, since it may refer to its model."""
    own = valfilter(_holds_parts, variables_of(function))
    if not own:
        return lambda: None
    code = function.__code__
    cells = {
        name: memo.setdefault(id(cell), CellType()) if name in own else cell
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
    }
    twin = with_cells(function, cells.values())
    memo[id(function)] = twins[id(function)] = twin

    def fill() -> None:
        copies = {id(value): deepcopy(value, memo) for value in own.values()}
        for name in own.keys() & cells:
            cells[name].cell_contents = copies[id(own[name])]
        twin.__defaults__ = tuple(copies.get(id(x), x) for x in function.__defaults__ or ())
        twin.__kwdefaults__ = valmap(lambda x: copies.get(id(x), x), function.__kwdefaults__ or {})
        vars(twin).update(deepcopy(vars(function), memo))

    return fill
