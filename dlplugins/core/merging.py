"""Merges plugins, and their nested classes of the same name, into single classes."""

import sys
from abc import ABCMeta
from collections.abc import Iterable, Sequence
from typing import Any

from dlplugins.core.annotations import annotations_of
from dlplugins.core.errors import CompositionError, closest
from dlplugins.core.typeclass import instance_types

# How alike a new nested name and a known one must be to count as a typo.
_NEAR_MISS = 0.85


class Merged(ABCMeta):
    """A class whose method resolution order is exactly its bases.

    Python's own order would let a plugin's choice of base classes overrule the order that the
    user listed, and the stages of optimizers.
    """

    def mro(cls) -> list[type]:
        is_subclass = vars(cls)["__module__"] != "dlplugins"  # As in `class Mine(hp.Dense)`.
        return super().mro() if is_subclass else [cls, *cls.__bases__, object]


def merge(name: str, bases: Iterable[type], **members: object) -> Any:
    return Merged(name, tuple(bases), {"__module__": "dlplugins", **members})


def is_builtin(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "dlplugins"


def order_plugins(listed: Sequence[type]) -> list[type]:
    """The listed plugins and their ancestors, outermost first, with the built-in ones last."""
    optional = [plugin for plugin in listed if not is_builtin(plugin)]
    for position, plugin in enumerate(optional):
        for earlier in optional[:position]:
            if earlier is plugin:
                raise CompositionError(f"{plugin.__name__} is listed twice.")
            if issubclass(earlier, plugin):
                raise CompositionError(
                    f"{plugin.__name__} cannot wrap {earlier.__name__}, which extends it. "
                    f"List {plugin.__name__} first, or leave it out."
                )
    outer = _linearize(optional[::-1])
    _refuse_two_definitions(outer, optional)
    everything = [ancestor for plugin in listed[::-1] for ancestor in plugin.__mro__]
    return outer + _last_occurrences(filter(is_builtin, everything))


def _refuse_two_definitions(plugins: Sequence[type], listed: Sequence[type]) -> None:
    """In a notebook, a plugin may still extend what an earlier run of another cell defined."""
    for plugin in listed:
        current = getattr(sys.modules.get(plugin.__module__), "__dict__", {})
        for base in plugin.__mro__[1:] if plugin.__module__ == "__main__" else ():
            newer = current.get(base.__qualname__, object)
            is_redefined = getattr(newer, "__module__", None) == base.__module__ == "__main__"
            if is_redefined and newer in plugins and not issubclass(newer, base):
                raise CompositionError(
                    f"{plugin.__name__} extends an earlier definition of {base.__name__}. "
                    f"Run the cell that defines {plugin.__name__} again."
                )


def _linearize(plugins: list[type]) -> list[type]:
    """Python's C3 order, over the optional plugins alone."""
    chains = [[cls for cls in plugin.__mro__[:-1] if not is_builtin(cls)] for plugin in plugins]
    chains.append(list(plugins))
    order: list[type] = []
    while chains := [chain for chain in chains if chain]:
        heads = [chain[0] for chain in chains]
        free = [head for head in heads if not any(head in chain[1:] for chain in chains)]
        if not free:
            names = ", ".join(dict.fromkeys(head.__name__ for head in heads))
            raise CompositionError(
                f"No order of {names} agrees with both the order listed and what they inherit."
            )
        order.append(free[0])
        chains = [[cls for cls in chain if cls is not free[0]] for chain in chains]
    return order


def _last_occurrences(classes: Iterable[type]) -> list[type]:
    return list(dict.fromkeys(list(classes)[::-1]))[::-1]


def own_pieces(plugin: type) -> dict[str, type]:
    """The nested classes that a plugin contributes for merging."""
    return {
        name: member
        for name, member in vars(plugin).items()
        if type(member) in (type, ABCMeta)
        and name[0].isupper()
        and not issubclass(member, BaseException | tuple)
        and not instance_types(member)
    }


class NestedClasses:
    """For each nested name, the pieces to merge, in order, and the names that it extends."""

    def __init__(self, plugins: Sequence[type]) -> None:
        self._by_plugin = {plugin: own_pieces(plugin) for plugin in plugins}
        owned = self._by_plugin.items()
        self._name_of = {piece: name for _, own in owned for name, piece in own.items()}
        self._plugin_of = {piece: plugin for plugin, own in owned for piece in own.values()}
        self.names = list(dict.fromkeys(self._name_of.values()))
        self.pieces = {name: self._collect(name) for name in self.names}

    def plugin_of(self, piece: type) -> type | None:
        return self._plugin_of.get(piece)

    def ancestors(self, name: str) -> list[str]:
        """The nested names that any plugin's class of this name extends, nearest first."""
        found = [name]
        for current in found:
            for piece in (piece for piece, own in self._name_of.items() if own == current):
                parents = (self._name_of.get(base) for base in piece.__mro__)
                found.extend(parent for parent in parents if parent and parent not in found)
        return found[1:]

    def _collect(self, name: str) -> list[type]:
        lineage = [name, *self.ancestors(name)]
        pieces = [own[key] for own in self._by_plugin.values() for key in lineage if key in own]
        bases = ((piece, cls) for piece in pieces for cls in piece.__mro__[:-1])
        order = _last_occurrences(c for piece, c in bases if c is piece or c not in self._name_of)
        # A class may reorder or wrap its own pieces, as optimizers do by stage.
        arrange = next((cls for cls in order if "_arrange" in vars(cls)), None)
        return list(vars(arrange)["_arrange"](order)) if arrange else order

    def refuse_near_misses(self, well_known: Iterable[str]) -> None:
        """A misspelt nested class would silently extend nothing."""
        known = set(well_known)
        for plugin, pieces in reversed(self._by_plugin.items()):
            for name, piece in pieces.items():
                stands_alone = name not in known and piece.__bases__ == (object,)
                match = closest(name, known, _NEAR_MISS) if stands_alone else None
                if match:
                    raise CompositionError(
                        f"{plugin.__name__}.{name} extends nothing. Did you mean `{match}`? "
                        "If it is a new class, give it a base class or a more distinct name."
                    )
            known.update(pieces)

    def refuse_clashing_state(self) -> None:
        """Two plugins that did not know of each other would silently share, or hide, an attribute."""
        for pieces in (list(self._by_plugin), *self.pieces.values()):
            for piece in pieces:
                for name, member in vars(piece).items():
                    if getattr(type(member), "is_state", False):
                        self._require_unshared(name, piece, pieces)

    def _require_unshared(self, name: str, piece: type, pieces: Sequence[type]) -> None:
        """One may redeclare the State on purpose: its plugin then extends that of the other."""
        for other in pieces:
            declares = name in vars(other) or name in annotations_of(other)
            first, second = (self._plugin_of.get(cls, cls) for cls in (piece, other))
            related = issubclass(first, second) or issubclass(second, first)
            is_alike = type(vars(other).get(name)) is type(vars(piece)[name])
            if declares and not (related and is_alike):
                raise CompositionError(
                    f"{piece.__qualname__} declares the State `{name}`, but "
                    f"{other.__qualname__} uses that name too. Rename it."
                )
