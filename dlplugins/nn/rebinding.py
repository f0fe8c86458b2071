"""Gives a model functions of its own, so that loading what they hold changes nothing else."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from dlplugins.core.trees import assemble, children
from dlplugins.nn.buffers import Buffer, is_inert
from dlplugins.nn.copying import with_cells
from dlplugins.nn.ownership import Search


def _held_by(thing: Any) -> list[Any]:
    """Nothing, for what cannot be made anew."""
    if isinstance(thing, CellType):
        with suppress(ValueError):  # It is empty.
            return [thing.cell_contents]
    elif isinstance(thing, FunctionType):
        return [thing.__closure__, thing.__defaults__, thing.__kwdefaults__, vars(thing)]
    elif type(thing) is partial:
        return [thing.func, thing.args, thing.keywords]
    elif isinstance(thing, MethodType):
        return [thing.__func__]
    elif (type(thing) in (list, dict) or isinstance(thing, tuple)) and not is_inert(thing):
        return [*(children(thing) or {}).values()]
    return []


def _leading_to(targets: Collection[object], roots: Iterable[object]) -> set[int]:
    holders: dict[int, list[object]] = {id(root): [] for root in roots}
    pending = list(roots)
    while pending:
        for part in _held_by(holder := pending.pop()):
            pending += [part] * (id(part) not in holders)
            holders.setdefault(id(part), []).append(holder)
    found, pending = set(), list(targets)
    while pending:
        if id(thing := pending.pop()) not in found:
            found.add(id(thing))
            pending += holders.get(id(thing), ())
    return found


def _remade(thing: Any, stale: set[int], made: dict[int, Any]) -> Any:
    if id(thing) not in stale or id(thing) in made:
        return made.get(id(thing), thing)
    twin: Any
    if isinstance(thing, CellType):  # First, since a function may refer to itself.
        twin = made[id(thing)] = CellType()
    parts = [_remade(part, stale, made) for part in _held_by(thing)]
    if isinstance(thing, CellType):
        for part in parts:
            twin.cell_contents = part
    elif isinstance(thing, FunctionType):
        twin = with_cells(thing, parts[0] or ())
        twin.__defaults__, twin.__kwdefaults__ = parts[1], dict(parts[2] or {})
        vars(twin).update(parts[3])
    elif isinstance(thing, partial):
        twin = partial(parts[0], *parts[1], **parts[2])
        vars(twin).update(vars(thing))
    elif isinstance(thing, MethodType):
        twin = MethodType(parts[0], thing.__self__)
    else:
        twin = assemble(type(thing), children(thing) or (), parts)
    return made.setdefault(id(thing), twin)


def bindings_of(model: Any, enters_models: bool = True) -> tuple[set[int], Search]:
    """The identities of the closure cells, functions and partials that hold its arrays."""
    search = Search(model, enters_models)
    parts = [part for _, part in search.everything(model.path_members())]
    places = [*parts, *search.variables().values()]
    return {id(x.binding) for x in places if isinstance(x, Buffer) and x.binding}, search


def rebind(model: Any, binding: object) -> Callable[[], None] | None:
    """Gives what undoes it. None if the model has `binding` through a class, a global or the like."""
    owners = [vars(each) for each in bindings_of(model)[1].owners() if hasattr(each, "__dict__")]
    places = [(each, name, value) for each in owners for name, value in each.items()]
    stale, made = _leading_to([binding], [value for *_, value in places]), dict[int, Any]()
    places = [place for place in places if id(place[2]) in stale]

    def undo() -> None:
        for attributes, name, value in places:
            attributes[name] = value

    for attributes, name, value in places:
        attributes[name] = _remade(value, stale, made)
    if id(binding) not in bindings_of(model)[0]:
        return undo
    undo()
    return None
