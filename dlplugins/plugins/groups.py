"""Which hyperparameters a group of weights can have values of its own for."""

import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from dlplugins.core.merging import is_builtin
from dlplugins.graph.guards.accesses import names_in, nested_code, variables_of
from dlplugins.graph.guards.packages import TRUST, Trust


def names_in_updates(hp: Any) -> set[str]:
    """Every name that the code of weights and optimizers might read, directly or through helpers."""
    nested = hp._nested
    pending: list[Any] = [
        piece
        for name, pieces in nested.pieces.items()
        if {"Weight", "Optimizer"} & {name, *nested.ancestors(name)}
        for piece in pieces
    ]
    names: set[str] = set()
    seen: dict[int, object] = {}
    while pending:
        thing = pending.pop()
        if id(thing) not in seen and _is_optional(thing):
            seen[id(thing)] = thing
            if isinstance(thing, FunctionType):
                own = {*names_in(thing.__code__), *_strings_in(thing)}
                holders = [thing.__globals__, *map(vars, hp.plugins), vars(hp), hp.hyperparameters]
                found = [each[name] for each in holders for name in own if name in each]
                found += [getattr(hp, name) for name in own if name in hp.hyperparameters]
                found += [
                    vars(m).get(name) for m in filter(inspect.ismodule, found) for name in own
                ]
                pending += [*found, *variables_of(thing).values()]
                names |= own
                if "getattr" in own:  # It may compute a name.
                    names |= {
                        name
                        for name in hp.hyperparameters
                        if any(map(name.count, _strings_in(thing)))
                    }
            pending += _parts_of(thing)
    return names


def _is_optional(thing: object) -> bool:
    """Whether it may hold the code of a plugin that is not built in."""
    kind = thing if isinstance(thing, type | FunctionType) else type(thing)
    is_wrapper = isinstance(thing, property | staticmethod) or hasattr(thing, "func")
    is_library = TRUST[kind.__module__] not in (Trust.USER, Trust.FRAMEWORK) or is_builtin(kind)  # type: ignore[arg-type]
    return is_wrapper or inspect.ismethod(thing) or not is_library


def _parts_of(thing: Any) -> list[Any]:
    if isinstance(thing, type):
        return [*vars(thing).values(), *thing.__bases__]
    wrapped = ("fget", "func", "__func__", "__wrapped__")
    return [type(thing), *(getattr(thing, name, None) for name in wrapped)]


def _strings_in(function: FunctionType) -> Iterator[str]:
    for code in (function.__code__, *nested_code(function.__code__)):
        yield from (
            each for each in code.co_consts if isinstance(each, str) and each.isidentifier()
        )
