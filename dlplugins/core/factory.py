"""The Factory, which merges plugins into one hyperparameters object."""

import copy
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Generic, TypeVar, overload

from dlplugins.core.context import Context, NestedClass, builtin_plugins, unknown_keyword
from dlplugins.core.copying import copy_context
from dlplugins.core.discovery import load_plugin
from dlplugins.core.errors import CompositionError
from dlplugins.core.hyperparameters import REQUIRED, declared_hyperparameters
from dlplugins.core.merging import NestedClasses, is_builtin, merge, order_plugins, own_pieces

P = TypeVar("P")


class Factory(Generic[P]):
    """Composes plugins, given as classes or as installed names.

    Built-in plugins are innermost. The rest apply in the order listed: in
    `Factory(Builtins, A, B)`, B wraps A.
    """

    @overload
    def __init__(self, first: type[P], /, *rest: type | str) -> None: ...
    @overload
    def __init__(self: "Factory[Any]", first: str, /, *rest: type | str) -> None: ...
    def __init__(self, first: type | str, /, *rest: type | str) -> None:
        listed = tuple(map(_as_plugin, (first, *rest)))
        plugins = tuple(order_plugins([Context, *listed]))
        hyperparameters = declared_hyperparameters(plugins)
        nested = NestedClasses(plugins)
        nested.refuse_near_misses(name for own in builtin_plugins() for name in own_pieces(own))
        nested.refuse_clashing_state()
        self.context_class = merge(
            "Hyperparameters",
            _with_stops(plugins),
            plugins=plugins,
            hyperparameters=hyperparameters,
            _listed=listed,
            nested_classes=nested,
            __reduce__=_reduce,
            __setstate__=_restore,
            __deepcopy__=copy_context,
            __copy__=lambda context: copy.deepcopy(context),  # Sharing cells would not be a copy.
            **hyperparameters,
            **{name: NestedClass(name) for name in nested.names},
        )

    def new(self, **values: object) -> P:
        """A context with these hyperparameters."""
        declared = self.context_class.hyperparameters
        for name in values:
            if name not in declared:
                raise CompositionError(unknown_keyword(name, declared))
        values = {name: values.get(name, each.default) for name, each in declared.items()}
        missing = [str(declared[name]) for name, value in values.items() if value is REQUIRED]
        if missing:
            raise CompositionError(f"`new` needs a value for {' and '.join(missing)}.")
        context = object.__new__(self.context_class)
        for name, value in values.items():
            setattr(context, name, value)
        context.hooks  # noqa: B018 - made now, so that a faulty hook is reported here.
        _initialise(context, reversed(context.plugins))
        made: P = context
        return made


def _initialise(context: Context, plugins: Iterable[type]) -> None:
    """Runs each plugin's `__init__`, innermost first."""
    for plugin in plugins:
        # A dataclass's `__init__` would only put the defaults back.
        if "__init__" in vars(plugin) and "__dataclass_fields__" not in vars(plugin):
            vars(plugin)["__init__"](context)


def _with_stops(plugins: Iterable[type]) -> Iterator[type]:
    """Ends the chain after each `__init__`, so that one which calls `super()` runs no other twice."""
    for plugin in plugins:
        yield plugin
        if "__init__" in vars(plugin):
            yield type("InitStop", (), {"__init__": lambda self: None, "__module__": "dlplugins"})


def _as_plugin(given: object) -> type:
    plugin = load_plugin(given) if isinstance(given, str) else given
    if not isinstance(plugin, type):
        raise CompositionError(f"A plugin is a class or an installed name, not {plugin!r}.")
    return plugin


def _reduce(context: Context) -> tuple[object, ...]:
    """Pickles the plugins and the state. Merged classes, hooks and caches are made again."""
    members = (pair for own in filter(is_builtin, context.plugins) for pair in vars(own).items())
    caches = (key for key, m in members if type(m) is cached_property and key.endswith("_cache"))
    derived = {"hooks", "executor", *context.nested_classes.names, *caches}
    state = {name: value for name, value in vars(context).items() if name not in derived}
    return _blank, vars(type(context))["_listed"], (state, context.hooks.registered())


def _restore(context: Context, saved: tuple[dict[str, object], list[tuple[str, object]]]) -> None:
    state, observers = saved
    vars(context).update(state)
    for name, observer in observers:
        context.hooks.register(observer, None if name.isdecimal() else name)


def _blank(*plugins: type) -> object:
    return object.__new__(Factory(*plugins).context_class)
