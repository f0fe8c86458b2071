"""Trees: tuples, lists, dicts and dataclasses, nested to any depth, with anything else as leaves."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple


class Branch(NamedTuple):
    """A container without its contents. Equal structures compare equal."""

    kind: type
    keys: tuple[Hashable, ...]
    children: tuple["Structure", ...]


Structure = Branch | None
LEAF: Structure = None


def children(tree: object) -> dict[Any, Any] | None:
    """The parts of a container by key, or None for a leaf. `None` is a container of nothing."""
    if isinstance(tree, (tuple, list)):
        return dict(enumerate(tree))
    if isinstance(tree, dict):
        return tree
    if tree is None:
        return {}
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def assemble(kind: type, keys: Iterable[Hashable], parts: Iterable[Any]) -> Any:
    """The inverse of `children`."""
    if kind is type(None):
        return None
    if issubclass(kind, tuple | list):
        return kind(*parts) if hasattr(kind, "_fields") else kind(parts)
    pairs = zip(keys, parts, strict=True)
    if issubclass(kind, dict):
        return dict(pairs) if issubclass(kind, defaultdict) else kind(dict(pairs))
    # `__init__` is bypassed: it may validate or derive fields, and the parts are not its arguments.
    instance: object = object.__new__(kind)
    for key, part in pairs:
        object.__setattr__(instance, str(key), part)
    return instance


def flatten_tree(
    tree: object, is_leaf: Callable[[object], bool] | None = None
) -> tuple[list[Any], Structure]:
    leaves: list[object] = []
    return leaves, _visit(tree, is_leaf, leaves)


def _visit(
    tree: object, is_leaf: Callable[[object], bool] | None, leaves: list[object]
) -> Structure:
    parts = None if is_leaf and is_leaf(tree) else children(tree)
    if parts is None:
        leaves.append(tree)
        return LEAF
    inner = tuple([_visit(part, is_leaf, leaves) for part in parts.values()])
    return Branch(type(tree), tuple(parts), inner)


def unflatten_tree(structure: Structure, leaves: Iterable[object]) -> Any:
    """Takes as many leaves as the structure holds, so an iterator can serve several trees."""
    return _fill(structure, iter(leaves))


def _fill(structure: Structure, leaves: Iterator[object]) -> object:
    if structure is None:
        return next(leaves)
    parts = [_fill(child, leaves) for child in structure.children]
    return assemble(structure.kind, structure.keys, parts)


def map_tree(function: Callable[[Any], object], tree: object) -> Any:
    leaves, structure = flatten_tree(tree)
    return unflatten_tree(structure, map(function, leaves))
