"""Finds what a traced function depends on, so that a change to it traces the function again."""

import inspect
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from dlplugins.core.errors import TracingError
from dlplugins.graph.node import Node
from dlplugins.graph.watch import Watch


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _is_library(module: object) -> bool:
    """NumPy's functions and ours are not reassigned, and every probe costs time at each call."""
    return str(module).partition(".")[0] in ("numpy", "dlplugins")


class Dependencies:
    """Watches the variables that functions name, and the items and attributes directly under them.

    It follows helper functions of the same module, and the methods of objects that are watched.
    """

    def __init__(
        self, functions: Sequence[Any], given: Iterable[Any] = (), models: Iterable[Any] = ()
    ) -> None:
        """`given` are objects that the functions were called with, and `models` those they called."""
        self.watch = Watch()
        self.generators: list[Any] = []
        self._seen: set[Any] = set()
        self._modules = {getattr(function, "__module__", "") for function in functions}
        self._names = {"__call__"}
        for value in (*functions, *models):
            self._variable(value, ["__call__"], "self")
        for value in given:
            self._variable(value, sorted(self._names), "an argument")

    def _model(self, model: Any) -> None:
        """Every attribute of a model counts, and so does every model within it."""
        if id(model) not in self._seen:
            self._seen.add(id(model))
            attributes = vars(model)
            title = type(model).__name__
            self.watch.value(attributes.__len__, f"the attributes of a {title}")
            for name in [name for name in attributes if not name.startswith("_model")]:
                self._entry(attributes, name, f"{title}.{name}", depth=2)
            for name in ("forward", *sorted(self._names)):
                self._method(model, name)

    def _function(self, function: FunctionType, owner: object = None) -> None:
        key = (id(function), id(owner))
        if key in self._seen or _is_library(function.__module__):
            return
        self._seen.add(key)
        self._modules.add(function.__module__)
        names = list(dict.fromkeys(names_in(function.__code__)))
        self._names.update(names)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        found = [("self", owner), *(("a default", each) for each in defaults)]
        for name in names:
            if name in function.__globals__:
                found.append((name, self.watch.entry(function.__globals__, name, f"`{name}`")))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                found.append(
                    (
                        name,
                        self.watch.identity(partial(getattr, cell, "cell_contents"), f"`{name}`"),
                    )
                )
            except ValueError:  # The variable is not assigned yet.
                continue
        for name, value in found:
            if isinstance(value, Iterator) and "next" in names:
                raise TracingError(
                    f"Traced code cannot take `next({name})`: it runs once, so every call would see "
                    "the same item. Pass the item as an argument."
                )
            self._variable(value, names, name)

    def _entry(self, attributes: Any, name: str, path: str, depth: int = 1) -> None:
        self._item(self.watch.entry(attributes, name, f"`{path}`"), depth, path)

    def _attribute(self, owner: object, name: str, path: str) -> None:
        self._item(self.watch.identity(partial(getattr, owner, name, None), f"`{path}`"), 1, path)

    def _method(self, owner: object, name: str) -> None:
        member = inspect.getattr_static(type(owner), name, None)
        member = (
            member.fget if isinstance(member, property) else getattr(member, "__wrapped__", member)
        )
        if isinstance(member, FunctionType):
            self._function(member, owner)

    def _variable(self, value: Any, names: list[str], path: str) -> None:
        self._item(value, 1, path)
        if isinstance(value, Node | FunctionType | np.ndarray) or (
            callable(value) and hasattr(value, "__wrapped__")
        ):
            return
        if isinstance(value, ModuleType) and _is_library(value.__name__):
            return
        if isinstance(value, type):
            for name in names if not _is_library(value.__module__) else ():
                if not callable(getattr(value, name, print)):
                    self._attribute(value, name, f"{path}.{name}")
            return
        attributes = getattr(value, "__dict__", {})
        for name in names:
            if name in attributes and id(value) not in self._seen:
                self._entry(attributes, name, f"{path}.{name}")
            elif name not in attributes and not _is_library(type(value).__module__):
                self._inherited(value, name, path)
        self._method(value, "__call__")

    def _inherited(self, value: object, name: str, path: str) -> None:
        """A slot, a method, or a class's default that the object may yet override."""
        member = inspect.getattr_static(type(value), name, None)
        if isinstance(member, FunctionType | property) or hasattr(member, "__wrapped__"):
            self._method(value, name)
        elif inspect.ismemberdescriptor(member) or (
            member is not None and not hasattr(member, "__get__")
        ):
            self._attribute(value, name, f"{path}.{name}")

    def _item(self, value: Any, depth: int, path: str) -> None:
        for item in [value, *self.watch.contents_of(value, depth, f"the contents of `{path}`")]:
            if isinstance(item, np.random.Generator | np.random.RandomState | random.Random):
                self.generators.append(item)
            elif getattr(type(item), "is_model", False):
                self._model(item)
            elif isinstance(item, partial):
                for part in (item.func, *item.args, *item.keywords.values()):
                    self._item(part, depth, path)
            elif isinstance(item, MethodType) and isinstance(item.__func__, FunctionType):
                self._function(item.__func__, item.__self__)
            elif isinstance(item, FunctionType) and item.__module__ in self._modules:
                self._function(item)
            elif callable(item) and hasattr(item, "__wrapped__"):
                self._modules.add(item.__module__)
                self._variable(item.__wrapped__, ["__call__"], path)
