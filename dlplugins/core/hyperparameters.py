"""Hyperparameters: the annotated attributes of plugins, and the checks on their values."""

import inspect
import math
import numbers
import os
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from dlplugins.core.annotations import annotations_of
from dlplugins.core.errors import ArgumentError, CompositionError, closest, suggestion
from dlplugins.core.paths import local_path

if TYPE_CHECKING:
    from dlplugins.core.context import Context

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Satisfies:
    """A limit on a hyperparameter: `Annotated[float, Satisfies("above 0", lambda x: x > 0)]`."""

    description: str
    test: Callable[[Any], bool]
    convert: Callable[[Any], object] = lambda value: value


NonNegative = Annotated[float, Satisfies("at least 0", lambda value: value >= 0)]
Positive = Annotated[float, Satisfies("above 0", lambda value: value > 0)]
Count = Annotated[int, Satisfies("at least 1", lambda value: value >= 1)]
Fraction = Annotated[float, Satisfies("at least 0 and below 1", lambda value: 0 <= value < 1)]

T = TypeVar("T")
_INCIDENTAL = "incidental"
Incidental = Annotated[T, _INCIDENTAL]
"""`Incidental[bool]` does not change what a run computes, so `fit` resumes under any value of it."""
_DEFINING = "defining"
Defining = Annotated[T, _DEFINING]
"""`Defining[float]` changes what saved weights compute, so `load` refuses another value of it."""


@dataclass(frozen=True)
class Hyperparameter:
    """A declaration, which also serves as the attribute on the context's class."""

    name: str
    plugin: type
    annotation: Any
    default: object
    is_defining: bool = False

    def __get__(self, context: "Context | None", owner: type | None = None) -> object:
        return self if context is None else context.read_hyperparameter(self.name)

    def __set__(self, context: "Context", value: object) -> None:
        context.write_hyperparameter(self.name, self.checked(value))

    def __str__(self) -> str:
        return f"`{self.name}` of {self.plugin.__name__}"

    @property
    def is_incidental(self) -> bool:
        return _is_marked(self.annotation, _INCIDENTAL)

    def checked(self, value: object) -> object:
        """`value` as the declared type."""
        try:
            return _convert(value, self.annotation)
        except ArgumentError as error:
            raise CompositionError(f"The hyperparameter {self} is not valid. {error}") from None
        except _MismatchError:
            is_marked = typing.get_origin(self.annotation) is Annotated
            options = typing.get_args(self.annotation.__origin__ if is_marked else self.annotation)
            words = [option for option in options if isinstance(option, str)]
            raise CompositionError(
                f"The hyperparameter {self} must be {_describe(self.annotation)}, "
                f"not {value!r} ({type(value).__name__})."
                + (suggestion(value, words) if isinstance(value, str) else "")
            ) from None


def declared_hyperparameters(plugins: Sequence[type]) -> dict[str, Hyperparameter]:
    """The hyperparameters of `plugins`, which are given outermost first."""
    declarers: dict[str, dict[type, object]] = {}
    for plugin in plugins:
        for name, annotation in own_annotations(plugin).items():
            declarers.setdefault(name, {})[plugin] = annotation
    return {name: _declaration(name, by_plugin, plugins) for name, by_plugin in declarers.items()}


def unknown_hyperparameter(name: str, known: Mapping[str, Hyperparameter]) -> str:
    match = closest(name, known)
    hint = f"Did you mean {known[match]}?" if match else f"There are: {', '.join(sorted(known))}."
    return f"`{name}` is not a hyperparameter of these plugins. {hint}"


def _declaration(
    name: str, declarers: dict[type, object], plugins: Sequence[type]
) -> Hyperparameter:
    outermost, *_, innermost = [*declarers] * 2
    for plugin in plugins:
        taken = plugin not in declarers and hasattr(vars(plugin).get(name), "__get__")
        if taken or (plugin in declarers and not issubclass(plugin, innermost)):
            raise CompositionError(
                f"{innermost.__name__} declares the hyperparameter `{name}`, and so "
                f"{plugin.__name__} cannot also define it. Rename one, or declare it in a plugin "
                "that both extend."
            )
    default = next((vars(plugin)[name] for plugin in plugins if name in vars(plugin)), REQUIRED)
    # A plugin that declares it again, for another default, does not change what it means.
    is_defining = any(_is_marked(annotation, _DEFINING) for annotation in declarers.values())
    return Hyperparameter(name, outermost, declarers[outermost], default, is_defining)


def _is_marked(annotation: object, marker: str) -> bool:
    """Also in a part, as in `Defining[float] | None`."""
    in_parts = (_is_marked(part, marker) for part in typing.get_args(annotation))
    return marker in getattr(annotation, "__metadata__", ()) or any(in_parts)


def own_annotations(plugin: type) -> dict[str, object]:
    found = {}
    for name, written in annotations_of(plugin).items():
        annotation = _resolve(written, plugin)
        is_state = hasattr(vars(plugin).get(name), "__set__")
        is_shared = (typing.get_origin(annotation) or annotation) in (ClassVar, TypeAlias)
        if not (name.startswith("_") or is_state or is_shared):
            found[name] = annotation
    return found


def _resolve(annotation: object, plugin: type) -> object:
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if not isinstance(annotation, str):
        return annotation
    module = sys.modules.get(plugin.__module__)
    try:
        return eval(annotation, vars(module) if module else {})
    except NameError:  # A type that is local to a function, or imported only for type checkers.
        return Any


class _MismatchError(Exception):
    pass


def _convert(value: object, annotation: object) -> object:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        value = _convert(value, arguments[0])
        for limit in (limit for limit in arguments if isinstance(limit, Satisfies)):
            if not limit.test(value):
                raise _MismatchError
            value = limit.convert(value)
        return value
    if origin in (typing.Union, types.UnionType):
        return _convert_to_any(value, arguments)
    if origin is Literal:
        fits = any(type(value) is type(option) and value == option for option in arguments)
    elif annotation in (bool, int, float):
        return _convert_number(value, annotation)
    elif annotation is Path and isinstance(value, str | os.PathLike):
        return local_path(value)
    elif origin in (tuple, list) and arguments and isinstance(value, tuple | list):
        repeated = origin is list or arguments[-1] is ...
        kinds = arguments[:1] * len(value) if repeated else arguments
        if len(kinds) == len(value):
            return origin(map(_convert, value, kinds))
        fits = False
    else:
        fits = _is_instance(value, origin or annotation)
    if not fits:
        raise _MismatchError
    return value


def _convert_to_any(value: object, options: tuple[object, ...]) -> object:
    for option in sorted(options, key=lambda option: option is not type(value)):
        with suppress(_MismatchError):
            return _convert(value, option)
    raise _MismatchError


def _convert_number(value: object, kind: type) -> object:
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    family = {bool: bool, int: numbers.Integral, float: numbers.Real}[kind]
    if isinstance(value, family) and isinstance(value, bool) == (kind is bool):
        number = kind(value)
        if kind is not float or not math.isnan(number):
            return number
    raise _MismatchError


def _is_instance(value: object, kind: Any) -> bool:
    try:
        return isinstance(value, kind)
    except TypeError:  # `Any`, type variables and plain protocols cannot be tested.
        return True


def _describe(annotation: object) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        limits = [limit.description for limit in arguments if isinstance(limit, Satisfies)]
        return ", ".join(limits if arguments[0] is Any else [_describe(arguments[0]), *limits])
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(repr, arguments))
    if annotation is type(None):
        return "None"
    if annotation is Path:
        return "a local path"
    return str(annotation) if origin else getattr(annotation, "__name__", str(annotation))
