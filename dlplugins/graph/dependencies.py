"""Finds what a traced function depends on, so that a change to it traces the function again."""

import inspect
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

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
            self._variable(value, ["__call__"])
        for value in given:
            self._variable(value, sorted(self._names))

    def _model(self, model: Any) -> None:
        """Every attribute of a model counts, and so does every model within it."""
        if id(model) not in self._seen:
            self._seen.add(id(model))
            attributes = vars(model)
            self.watch.value(attributes.__len__)
            for name in [name for name in attributes if not name.startswith("_model")]:
                self._item(self.watch.entry(attributes, name), depth=2)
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
        found = [owner, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for name in names:
            if name in function.__globals__:
                found.append(self.watch.entry(function.__globals__, name))
        for cell in function.__closure__ or ():
            try:
                found.append(self.watch.identity(partial(getattr, cell, "cell_contents")))
            except ValueError:  # The variable is not assigned yet.
                continue
        for value in found:
            self._variable(value, names)

    def _method(self, owner: object, name: str) -> None:
        member = inspect.getattr_static(type(owner), name, None)
        member = (
            member.fget if isinstance(member, property) else getattr(member, "__wrapped__", member)
        )
        if isinstance(member, FunctionType):
            self._function(member, owner)

    def _variable(self, value: Any, names: list[str]) -> None:
        self._item(value, depth=1)
        if isinstance(value, Node | FunctionType | np.ndarray) or (
            callable(value) and hasattr(value, "__wrapped__")
        ):
            return
        if isinstance(value, ModuleType) and _is_library(value.__name__):
            return
        if isinstance(value, type):
            for name in names if not _is_library(value.__module__) else ():
                if not callable(getattr(value, name, print)):
                    self._item(self.watch.identity(partial(getattr, value, name, None)), depth=1)
            return
        attributes = getattr(value, "__dict__", {})
        for name in names:
            if name in attributes and id(value) not in self._seen:
                self._item(self.watch.entry(attributes, name), depth=1)
            elif name not in attributes and not _is_library(type(value).__module__):
                self._inherited(value, name)
        self._method(value, "__call__")

    def _inherited(self, value: object, name: str) -> None:
        """A slot, a method, or a class's default that the object may yet override."""
        member = inspect.getattr_static(type(value), name, None)
        if isinstance(member, FunctionType | property) or hasattr(member, "__wrapped__"):
            self._method(value, name)
        elif inspect.ismemberdescriptor(member) or (
            member is not None and not hasattr(member, "__get__")
        ):
            self._item(self.watch.identity(partial(getattr, value, name, None)), depth=1)

    def _item(self, value: Any, depth: int) -> None:
        for item in [value, *self.watch.contents_of(value, depth)]:
            if isinstance(item, np.random.Generator | np.random.RandomState | random.Random):
                self.generators.append(item)
            elif getattr(type(item), "is_model", False):
                self._model(item)
            elif isinstance(item, partial):
                for part in (item.func, *item.args, *item.keywords.values()):
                    self._item(part, depth)
            elif isinstance(item, MethodType) and isinstance(item.__func__, FunctionType):
                self._function(item.__func__, item.__self__)
            elif isinstance(item, FunctionType) and item.__module__ in self._modules:
                self._function(item)
            elif callable(item) and hasattr(item, "__wrapped__"):
                self._item(item.__wrapped__, depth)
