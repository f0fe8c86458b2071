"""Checksums of functions, classes and objects: of their code and contents, and not of their names."""

import copyreg
import dis
import inspect
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from dlplugins.core.annotations import annotations_of
from dlplugins.core.context import Context
from dlplugins.core.errors import DLPluginsError
from dlplugins.graph.arrays import is_array
from dlplugins.graph.columns import names_of
from dlplugins.graph.guards.accesses import names_in
from dlplugins.graph.node import Node
from dlplugins.graph.state import State
from dlplugins.nn.model import Model
from dlplugins.training.dataset import (
    Dataset,
    Extras,
    as_array,
    digest,
    digest_by_column,
    extras_of,
)
from dlplugins.training.padding import Ragged

UNKNOWN = "unknown"
"""The description of what cannot be compared."""

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))


def is_library(definition: object) -> bool:
    """Its code goes by its name, since a run must resume under a later release."""
    name = getattr(definition, "__name__" if inspect.ismodule(definition) else "__module__") or ""
    package = name.partition(".")[0]
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_installed = package in sys.stdlib_module_names or file.startswith(_INSTALLED)
    return package in ("dlplugins", "plugins_contrib") or (name != "__main__" and is_installed)


def describe(value: object, is_lenient: bool = False) -> str:
    """If `is_lenient`, lists and sets, which code mostly logs to, and what is opaque, are left out."""
    try:
        text = ascii(_Describer(is_lenient).of(value))
    except (_OpaqueError, RecursionError):
        return UNKNOWN
    return f"{zlib.crc32(text.encode()):08x}"


class _OpaqueError(Exception):
    pass


class _Describer:
    def __init__(self, is_lenient: bool) -> None:
        self._is_lenient = is_lenient
        self._open: list[int] = []
        self._definitions: set[int] = set()

    def of(self, value: object) -> object:
        if type(value) in _PLAIN:
            return value
        if id(value) in self._open or id(value) in self._definitions:
            return "again"
        if isinstance(value, type | FunctionType):
            self._definitions.add(id(value))
        self._open.append(id(value))
        try:
            return self._of_new(value)
        finally:
            self._open.pop()

    def _of_new(self, value: Any) -> object:
        if isinstance(value, Node) and isinstance(value.source, np.ndarray):
            return self.of(value.source)
        if isinstance(value, Context | Model | Node):  # A checkpoint holds their contents.
            return "saved"
        if isinstance(value, PurePath | np.dtype):
            return str(value)
        if isinstance(value, ModuleType | np.ufunc):
            return value.__name__
        if isinstance(value, Enum):
            return value.name, self.of(value.value)
        if isinstance(value, type):
            return self._of_class(value)
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, list | set) and self._is_lenient:
            return "a log"
        if isinstance(value, tuple | list):
            return [self.of(each) for each in value]
        if isinstance(value, set | frozenset):
            return sorted(ascii(self.of(each)) for each in value)
        if isinstance(value, dict):
            keyed = sorted(((ascii(self.of(k)), k) for k in value), key=lambda pair: pair[0])
            return [(text, self.of(value[key])) for text, key in keyed]
        if hasattr(value, "tocoo"):
            entries = value.tocoo()
            return value.shape, digest([entries.row, entries.col, entries.data])
        return self._of_array(value) if is_array(value) else self._of_object(value)

    def _of_array(self, value: object) -> object:
        try:
            return digest_by_column(as_array(value), names_of(value))
        except DLPluginsError:
            return names_of(value), self.of(tuple(np.asarray(value, object).flat))

    def _of_object(self, value: Any) -> object:
        for kind, names in (
            (partial, ("func", "args", "keywords")),
            (MethodType, ("__func__", "__self__")),
            (property, ("fget", "fset")),
            (cached_property, ("func",)),
            (staticmethod | classmethod, ("__func__",)),
            (State, ("_initial",)),
        ):
            if isinstance(value, kind):
                return [self.of(getattr(value, name)) for name in names]
        if isinstance(value, BuiltinFunctionType):
            return value.__name__, self.of(value.__self__)
        if hasattr(value, "__wrapped__"):
            return type(value).__name__, self.of(value.__wrapped__)
        if isinstance(value, Ragged):
            return digest_by_column(value, None)
        if isinstance(value, Extras):
            return self.of(value.to_compare())
        if type(value) is Dataset:
            return "Dataset", self.of((*value.arrays, *extras_of(value).to_compare()))
        if type(value).__module__.partition(".")[0] == "dlplugins":  # Its insides may change.
            return type(value).__name__, None
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            if self._is_lenient:
                return type(value).__name__
            raise _OpaqueError from None
        if isinstance(recipe, str):
            return recipe
        # The first is the function that would make it, whose name a later release may change.
        contents = (tuple(each) if isinstance(each, Iterator) else each for each in recipe[1:])
        constants = {name: getattr(value, name, None) for name in _annotated(type(value))}
        return self.of((type(value), constants, *contents))

    def _of_class(self, cls: type) -> object:
        if is_library(cls):
            return cls.__qualname__
        settings = annotations_of(cls)  # Hyperparameters are compared by their values.
        own = {name: x for name, x in vars(cls).items() if not _is_derived(name, x)}
        kept = (FunctionType, State)
        members = {n: x for n, x in own.items() if isinstance(x, kept) or n not in settings}
        return [self.of(base) for base in cls.__bases__ if not is_library(base)], self.of(members)

    def _of_function(self, function: FunctionType) -> object:
        code, captured = function.__code__, []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                captured.append(cell.cell_contents)
        if is_library(function):
            return function.__name__, self.of(tuple(captured))
        if hasattr(function, "__wrapped__") and is_library(inspect.getmodule(code) or function):
            return self.of(function.__wrapped__)
        if hasattr(function, "dlplugins_impl"):  # What a hook captures is where it reports to.
            return _of_code(code, {})
        names = list(dict.fromkeys(names_in(code)))
        known = function.__globals__
        used = [known[name] for name in names if name in known]
        for module in [each for each in (*used, *captured) if isinstance(each, ModuleType)]:
            if not is_library(module):
                used += [vars(module)[name] for name in names if name in vars(module)]
        defaults = function.__defaults__, function.__kwdefaults__
        return _of_code(code, known), self.of((defaults, *captured, *used))


def describe_code(function: FunctionType) -> str:
    """Its instructions alone, without the values that they read."""
    return describe(_of_code(function.__code__, function.__globals__))


def _annotated(cls: type) -> list[str]:
    own = (base for base in cls.__mro__ if not is_library(base))
    return [name for base in own for name in annotations_of(base)]


def _is_derived(name: str, member: object) -> bool:
    """What Python or the Factory adds to a class."""
    if isinstance(member, FunctionType):
        return name in ("__repr__", "__annotate_func__")
    return name.startswith(("__", "_abc")) or name == "hp" or inspect.ismemberdescriptor(member)


def _of_code(code: CodeType, known: dict[str, object]) -> object:
    """Without its lines, its docstring and the names of its variables."""
    found = []
    for step in dis.get_instructions(code):
        argument = step.argval if step.opcode in (*dis.hasconst, *dis.hasname) else step.arg
        if isinstance(argument, CodeType):
            argument = _of_code(argument, known)
        elif isinstance(argument, frozenset):
            argument = sorted(map(ascii, argument))
        elif step.opname == "LOAD_GLOBAL" and argument in known:
            argument = [name for name in code.co_names if name in known].index(argument)
        found.append((step.opname, argument))
    return found
