"""What a chain of lookups in code does with the value that it starts from."""

from dlplugins.graph.guards.accesses import (
    UNKNOWN,
    Access,
    Lookup,
)
from dlplugins.graph.guards.contents import LAYOUT, MUTATORS

_CHANGERS = {*MUTATORS, "setdefault", "pop", "popleft", "popitem"}


def changes(lookups: tuple[Lookup, ...], use: str) -> bool:
    """What code changes is a cache or a log, and no constant."""
    is_called = bool(lookups) and lookups[-1].kind == "attribute" and lookups[-1].key in _CHANGERS
    return is_called or use in ("write", "update", "increment")


def only_changes(lookups: tuple[Lookup, ...]) -> bool:
    """As `log.append` does, and not `cache.setdefault`."""
    return bool(lookups) and lookups[-1].kind == "attribute" and lookups[-1].key in MUTATORS


def from_outside(access: Access) -> Access:
    """What an access of a function within another is, to that other."""
    return access if access.root.scope == "global" else access._replace(root=UNKNOWN)


def is_of_layout(lookups: tuple[Lookup, ...]) -> bool:
    """As `.shape[0]` is, and not `.size.weight`."""
    names = [key for kind, key in lookups if kind != "item"]
    return len(names) > 1 and names[-1] in LAYOUT
