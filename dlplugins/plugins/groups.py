"""Which hyperparameters a group of weights can have values of its own for."""

import inspect
from types import FunctionType

from dlplugins.core.context import Context
from dlplugins.core.merging import is_builtin
from dlplugins.graph.guards.accesses import names_in, nested_code, variables_of
from dlplugins.graph.guards.packages import TRUST, Trust


def names_in_updates(hp: Context) -> set[str]:
    """Every name that the code of weights and optimizers might read, directly or through helpers."""
    nested = hp.nested_classes
    pending: list[object] = [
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
