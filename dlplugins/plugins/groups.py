"""What a group of weights can have of its own: values of hyperparameters, and plugins to skip."""

import inspect
from collections.abc import Iterable
from types import FunctionType

from dlplugins.core.context import Context
from dlplugins.core.errors import CompositionError, suggestion
from dlplugins.core.merging import is_builtin
from dlplugins.graph.guards.accesses import names_in, nested_code, variables_of
from dlplugins.graph.guards.packages import TRUST, Trust
from dlplugins.plugins.skipping import pieces_named

Plugins = type | str | Iterable[type | str]


def pieces_of(hp: Context, names: tuple[str, ...]) -> frozenset[type]:
    """Those that pass a weight by, if its group is `without` the plugins of these names."""
    return pieces_named(names, vars(type(hp))["_listed"], hp.nested_classes)


def names_to_skip(hp: Context, given: Plugins) -> tuple[str, ...]:
    """Names, which a checkpoint can hold. It refuses a plugin that would go on acting."""
    each = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return tuple(sorted({_name_to_skip(hp, plugin) for plugin in each}))


def _name_to_skip(hp: Context, given: object) -> str:
    name = given.__name__ if isinstance(given, type) else given
    if not isinstance(name, str):
        raise CompositionError(f"`without` takes plugins, or their names, and not {given!r}.")
    found = [plugin for plugin in hp.plugins if plugin.__name__ == name]
    if not found or given not in (name, *found):
        hint = "" if found else suggestion(name, [plugin.__name__ for plugin in hp.plugins])
        raise CompositionError(f"`without` names {name}, which is no plugin of this context.{hint}")
    if len(found) > 1:
        raise CompositionError(f"`without` cannot tell two plugins named {name} apart. Rename one.")
    (plugin,) = found
    if is_builtin(plugin) or not pieces_of(hp, (name,)):
        raise CompositionError(
            f"{name} belongs to the whole context: it has no piece that updates one weight, "
            "so a group cannot be `without` it."
        )
    for method in {"deltas", "update"} & vars(plugin).keys():
        if "is_without" not in _names_reached(hp, [vars(plugin)[method]]):
            raise CompositionError(
                f"{name}.{method} acts on all of a step's weights, and never asks "
                f"`weight.is_without({name})`, so a group cannot be `without` it."
            )
    return name


def names_in_updates(hp: Context) -> set[str]:
    """Every name that the code of weights and optimizers might read, directly or through helpers."""
    nested = hp.nested_classes
    pending: list[object] = [
        piece
        for name, pieces in nested.pieces.items()
        if {"Weight", "Optimizer"} & {name, *nested.ancestors(name)}
        for piece in pieces
    ]
    return _names_reached(hp, pending)


def _names_reached(hp: Context, pending: list[object]) -> set[str]:
    names: set[str] = set()
    seen: dict[int, object] = {}
    while pending:
        thing = pending.pop()
        if id(thing) not in seen and _is_optional(thing):
            seen[id(thing)] = thing
            if isinstance(thing, FunctionType):
                strings = _strings_in(thing)
                own = {*names_in(thing.__code__), *strings}
                holders = [thing.__globals__, *map(vars, hp.plugins), vars(hp), hp.hyperparameters]
                found = [each[name] for each in holders for name in own if name in each]
                found += [getattr(hp, name) for name in own if name in hp.hyperparameters]
                modules = list(filter(inspect.ismodule, found))
                found += [vars(module).get(name) for module in modules for name in own]
                pending += [*found, *variables_of(thing).values()]
                names |= own
                if "getattr" in own:  # It may compute a name.
                    names |= {name for name in hp.hyperparameters if any(map(name.count, strings))}
            pending += _parts_of(thing)
    return names


def _is_optional(thing: object) -> bool:
    """Whether it may hold the code of a plugin that is not built in."""
    kind = thing if isinstance(thing, type | FunctionType) else type(thing)
    is_wrapper = isinstance(thing, property | staticmethod) or hasattr(thing, "func")
    is_library = TRUST[kind.__module__] not in (Trust.USER, Trust.FRAMEWORK) or is_builtin(kind)  # type: ignore[arg-type]
    return is_wrapper or inspect.ismethod(thing) or not is_library


def _parts_of(thing: object) -> list[object]:
    if isinstance(thing, type):
        return [*vars(thing).values(), *thing.__bases__]
    wrapped = ("fget", "func", "__func__", "__wrapped__")
    return [type(thing), *(getattr(thing, name, None) for name in wrapped)]


def _strings_in(function: FunctionType) -> set[str]:
    codes = function.__code__, *nested_code(function.__code__)
    constants = (each for code in codes for each in code.co_consts)
    return {each for each in constants if isinstance(each, str) and each.isidentifier()}
