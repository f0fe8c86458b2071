"""Lets the pieces of a plugin pass a weight by, and keep no `State` for it."""

from collections.abc import Sequence
from functools import lru_cache
from types import FunctionType
from typing import Any

from dlplugins.core.fusible import fusible
from dlplugins.core.merging import NestedClasses, is_builtin, own_pieces
from dlplugins.graph.state import State, declared_states


def update_pieces(plugin: type, nested: NestedClasses) -> set[type]:
    """What it adds to weights and to optimizers, with any mixins of those."""
    return {
        base
        for name, piece in own_pieces(plugin).items()
        if {"Weight", "Optimizer"} & {name, *nested.ancestors(name)}
        for base in piece.__mro__[:-1]
        if nested.plugin_of(base) in (plugin, None) and not is_builtin(base)
    }


@lru_cache(maxsize=256)
def pieces_named(
    names: tuple[str, ...], listed: tuple[type, ...], nested: NestedClasses
) -> frozenset[type]:
    """A plugin with no piece of its own, such as AdamW, stands for those that it alone brings."""
    ancestry = {base for plugin in listed for base in plugin.__mro__[:-1]}
    named = {plugin for plugin in ancestry if plugin.__name__ in names}
    others = [x for x in listed if not any(issubclass(plugin, x) for plugin in named)]
    skipped: set[type] = set()
    for plugin in named:
        skipped |= update_pieces(plugin, nested) or {
            piece
            for base in plugin.__mro__[1:-1]
            if not any(issubclass(other, base) for other in others)
            for piece in update_pieces(base, nested)
            if getattr(piece, "stage", None) != "rate"
        }
    return frozenset(skipped)


def gates(piece: type, pieces: Sequence[type]) -> list[type]:
    """A class to put just outside `piece`, that leads around its overrides where it is skipped.

    The methods that it introduces stay, since other pieces may rely on them.
    """
    inner = pieces[pieces.index(piece) + 1 :]
    names = [
        name
        for name, member in vars(piece).items()
        if type(member) is FunctionType and name[0] != "_" and any(name in vars(x) for x in inner)
    ]
    if is_builtin(piece) or not names:
        return []
    gate = type("Gate", (), {"__module__": __name__})

    def lead_around(name: str) -> None:
        def method(self: Any, /, *arguments: object, **keywords: object) -> object:
            after = piece if piece in self.skipped_pieces else gate
            return getattr(super(after, self), name)(*arguments, **keywords)

        setattr(gate, name, fusible(method))

    for name in names:
        lead_around(name)
    return [gate]


def start_states(weight: Any, running: type | None = None) -> None:
    """Starts the `State` that a function gives, which may read the weight, before that is updated.

    That of a plugin with a `delta` waits until that is `running`. Any other starts when it is used.
    """
    kind = type(weight)
    if "_computed_states" not in vars(kind):
        type.__setattr__(kind, "_computed_states", _computed_states(weight))
    for state, owner, awaited in vars(kind)["_computed_states"]:
        if running in awaited if awaited else owner not in weight.skipped_pieces:
            state.cell(weight)


def _computed_states(weight: Any) -> list[tuple[State, type, list[type]]]:
    """Each with the piece that declares it, and the pieces of that plugin that have a `delta`."""
    plugin_of, found = weight.hp.nested_classes.plugin_of, []
    optimizer = getattr(weight.hp, weight.optimizer_name)
    refining = [x for x in optimizer.__mro__ if "delta" in vars(x) and not is_builtin(x)]
    for state in declared_states(type(weight)):
        if state.is_computed:
            owner = next(x for x in type(weight).__mro__ if state.name in vars(x))
            own = [x for x in refining if plugin_of(x) is plugin_of(owner) is not None]
            found.append((state, owner, own))
    return found
