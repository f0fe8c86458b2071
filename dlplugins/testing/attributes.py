"""What plugins keep outside `State`: in attributes, in their classes, and in globals."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from dlplugins.core.merging import is_builtin
from dlplugins.graph.guards.accesses import nested_code

_CONTAINERS = (dict, list, set, deque, np.ndarray)


class Variable(NamedTuple):
    """An item of a dict or a list, or an attribute of anything else."""

    holder: object
    key: Any

    @property
    def place(self) -> tuple[int, object]:
        return id(self.holder), self.key

    def read(self) -> Any:
        if isinstance(self.holder, dict | list):
            return self.holder[self.key]
        return getattr(self.holder, self.key)

    def write(self, value: object) -> None:
        if isinstance(self.holder, dict | list):
            self.holder[self.key] = value
        else:
            setattr(self.holder, self.key, value)


def _is_data(value: object) -> bool:
    return not (callable(value) or inspect.ismodule(value) or hasattr(type(value), "__get__"))


class PluginCode:
    """The optional plugins' classes and functions, with the helpers of the same modules."""

    def __init__(self, plugins: Iterable[type]) -> None:
        self.names: set[str] = set()
        """Every name and string that the code has."""
        self.constants: list[object] = []
        self._classes: list[type] = []
        self._outer: list[Variable] = []
        self._seen: set[int] = set()
        optional = [plugin for plugin in plugins if not is_builtin(plugin)]
        self._modules = {plugin.__module__ for plugin in optional} - {"builtins", "check_plugin"}
        for plugin in optional:
            self._visit(plugin)

    def _visit(self, member: object) -> None:
        if isinstance(member, property | staticmethod | classmethod):
            member = member.fget if isinstance(member, property) else member.__func__
        if not isinstance(member, type | FunctionType):
            return
        if member.__module__ not in self._modules or id(member) in self._seen:
            return
        self._seen.add(id(member))
        if isinstance(member, type):
            self._classes.append(member)
            inner = [*member.__bases__, *vars(member).values()]
        else:
            named = self._read(member.__code__) & member.__globals__.keys()
            outer = [Variable(member.__globals__, name) for name in named]
            outer += [Variable(c, "cell_contents") for c in member.__closure__ or () if _is_set(c)]
            self._outer += [variable for variable in outer if _is_data(variable.read())]
            self.constants += member.__defaults__ or ()
            inner = [getattr(member, "__wrapped__", None), *(each.read() for each in outer)]
        for each in inner:
            self._visit(each)

    def _read(self, code: CodeType) -> set[str]:
        names: set[str] = set()
        for each in (code, *nested_code(code)):
            names.update(each.co_names, (x for x in each.co_consts if isinstance(x, str)))
            for constant in each.co_consts:
                self.constants += constant if isinstance(constant, tuple) else [constant]
        self.names |= names
        return names

    def variables(self, owners: Iterable[object] = ()) -> Iterator[Variable]:
        """What the code names in `owners`, its classes and its globals, and all within that."""
        pending = deque(self._outer)
        for owner in (*owners, *self._classes):
            pending += self._attributes(owner)
        seen = set()
        while pending:
            variable = pending.popleft()
            if variable.place in seen:
                continue
            seen.add(variable.place)
            yield variable
            value = variable.read()
            if isinstance(value, dict | list):
                keys = value if isinstance(value, dict) else range(len(value))
                pending += [Variable(value, key) for key in keys]
            elif isinstance(value, SimpleNamespace) or type(value).__module__ in self._modules:
                pending += self._attributes(value)

    def _attributes(self, owner: object) -> list[Variable]:
        members = getattr(owner, "__dict__", {})
        named = [name for name in members if name in self.names and not name.startswith("__")]
        return [Variable(owner, name) for name in named if _is_data(members[name])]

    def remember(self) -> Callable[[], None]:
        """A function that makes classes and globals as they are now, as a new process would."""
        names = {kind: {*vars(kind)} for kind in self._classes}
        values = [(variable, variable.read()) for variable in self.variables()]
        copies = [(x, x.copy()) for _, x in values if isinstance(x, _CONTAINERS)]

        def restore() -> None:
            for kind, known in names.items():
                for name in vars(kind).keys() - known:
                    delattr(kind, name)
            for container, contents in copies:
                _refill(container, contents)
            for variable, value in values:
                with suppress(AttributeError):  # It is frozen, and so has not changed.
                    variable.write(value)

        return restore


def _is_set(cell: CellType) -> bool:
    with suppress(ValueError):
        return cell.cell_contents is not cell
    return False


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, np.ndarray):
        if container.flags.writeable:
            container[...] = contents
    elif isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
