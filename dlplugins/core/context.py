"""The base of every plugin, and so of the hyperparameters object that a Factory makes."""

import reprlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, Self, SupportsIndex

from dlplugins.core.errors import CompositionError, MissingPluginError, closest, suggestion
from dlplugins.core.hooks import Hooks
from dlplugins.core.hyperparameters import Hyperparameter, own_annotations, unknown_hyperparameter
from dlplugins.core.markup import card, table
from dlplugins.core.merging import NestedClasses, is_builtin, merge
from dlplugins.core.origins import user_frame


class Context:
    """Holds hyperparameters, hooks, and the merged nested classes, each of which has `hp`."""

    plugins: ClassVar[tuple[type, ...]]
    """The plugins, outermost first."""
    hyperparameters: ClassVar[dict[str, Hyperparameter]]
    """The declarations, by name."""
    nested_classes: ClassVar[NestedClasses]

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        raise CompositionError(
            f"A plugin is not made directly. Write `Factory({cls.__name__}).new()`."
        )

    @cached_property
    def hooks(self) -> Hooks:
        return Hooks(self, self.plugins)

    @cached_property
    def _values(self) -> dict[str, Any]:
        return {}

    def read_hyperparameter(self, name: str) -> object:
        return self._values[name]

    def write_hyperparameter(self, name: str, value: object) -> None:
        self._values[name] = value

    def __repr__(self) -> str:
        listed = ", ".join(plugin.__name__ for plugin in vars(type(self))["_listed"])
        values = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.hyperparameters)
        return f"Factory({listed}).new({values})"

    def _repr_html_(self) -> str:
        listed = vars(type(self))["_listed"]
        shown = [p for p in self.plugins[::-1] if p in listed or not is_builtin(p)]
        declared = self.hyperparameters.items()
        rows = [(key, reprlib.repr(getattr(self, key)), by.plugin.__name__) for key, by in declared]
        order = " → ".join(plugin.__name__ for plugin in shown)
        values = table(("hyperparameter", "value", "plugin"), rows)
        return card("Plugins, innermost first:", order, values)

    def __getattr__(self, name: str) -> Any:
        """A type checker knows only the first plugin, and so must let the others' members pass."""
        raise missing_attribute(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if not (name.startswith("_") or hasattr(type(self), name) or name in vars(self)):
            _check_new_attribute(self, name)
        super().__setattr__(name, value)


class NestedClass:
    """Merges a nested class for a context when it is first asked for."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, context: Context | None, owner: type[Context]) -> object:
        if context is None:
            return self
        name, nested = self._name, owner.nested_classes
        parents = [getattr(context, parent) for parent in nested.ancestors(name)]
        merged = merge(name, [*parents, *nested.pieces[name], _Picklable], hp=context)
        return vars(context).setdefault(name, merged)


class _Picklable:
    """A merged class cannot be imported, so its objects are rebuilt through their context."""

    hp: Context

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if vars(self.hp).get(type(self).__name__) is not type(self):
            return super().__reduce_ex__(protocol)
        return _blank, (self.hp, type(self).__name__), self.__getstate__()


def _blank(context: Context, name: str) -> object:
    return object.__new__(getattr(context, name))


def builtin_plugins(root: type[Context] = Context) -> Iterator[type]:
    for plugin in root.__subclasses__():
        if is_builtin(plugin) and "_listed" not in vars(plugin):
            yield plugin
            yield from builtin_plugins(plugin)


def missing_attribute(context: Context, name: str) -> AttributeError:
    """Names the plugin that would provide `name`, or else the closest spelling."""
    if name.startswith("_"):  # Python itself asks for such names, many times for each class.
        return AttributeError(f"This context has no `{name}`.")
    providers = [p for p in builtin_plugins() if name in vars(p)]
    if providers:
        plugin = min(providers, key=lambda provider: len(provider.__mro__)).__name__
        return MissingPluginError(f"`hp.{name}` needs the plugin {plugin}: add it to the Factory.")
    public = [known for known in dir(type(context)) if not known.startswith("_")]
    return MissingPluginError(f"No plugin of `hp` provides `{name}`.{suggestion(name, public)}")


def _check_new_attribute(context: Context, name: str) -> None:
    """Plugins may keep what they like on `hp`. From anyone else, a new name is a typo."""
    writer = user_frame().f_code.co_qualname
    by_plugin = any(writer.startswith(f"{plugin.__qualname__}.") for plugin in context.plugins)
    if not by_plugin or closest(name, context.hyperparameters, cutoff=0.9):
        raise CompositionError(unknown_keyword(name, context.hyperparameters))


def unknown_keyword(name: str, known: Mapping[str, Hyperparameter]) -> str:
    """Names the built-in plugin that declares `name`, or else the closest spelling."""
    for plugin in builtin_plugins():
        if name in own_annotations(plugin):
            return f"`{name}` needs the plugin {plugin.__name__}: add it to the Factory."
    return unknown_hyperparameter(name, known)
