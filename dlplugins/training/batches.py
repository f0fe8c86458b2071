"""The rows of a batch, `(*inputs, target)`, whose parts may be any trees of arrays and lists."""

from collections.abc import Sequence
from typing import Any

from dlplugins.core.errors import DataError
from dlplugins.core.trees import flatten_tree, unflatten_tree
from dlplugins.graph.arrays import is_array, snapshot


def rows_of(batch: Sequence[Any]) -> int:
    """By its target."""
    target = batch[-1]
    if getattr(target, "ndim", 0):
        return len(target)
    parts = flatten_tree(target, lambda tree: isinstance(tree, list))[0]
    first = next((part for part in parts if _length(part) is not None), [None])
    if isinstance(first, list):
        # A list of arrays holds either a row in each, or a whole column, as loaders make them.
        inputs = (leaf for leaf in flatten_tree(batch[:-1])[0] if is_array(leaf))
        rows = next(filter(None, map(_length, inputs)), None)
        if rows is not None and _has_columns(first, rows):
            return rows
    return _length(first) or 0


def rows_between(batch: Sequence[Any], start: int, end: int) -> tuple[Any, ...]:
    """Each part keeps its type. One that has no rows, such as a number, stays whole."""
    rows = rows_of(batch)

    def is_rows(tree: object) -> bool:
        if not isinstance(tree, list) or len(tree) != rows:
            return False
        if _has_columns(tree, rows) and not isinstance(tree[0], list):
            raise DataError(
                f"A batch of {rows} rows holds a list of {rows} arrays of as many rows, which "
                "could be shared out either way. Stack rows in an array, or put inputs in a tuple."
            )
        return True

    leaves, structure = flatten_tree(tuple(batch), lambda t: is_rows(t) or _is_flat_list(t))
    lengths = [_length(leaf) for leaf in leaves]
    if (found := {length for length in lengths if length is not None}) != {rows}:
        raise DataError(
            "To be shared out, the arrays of a batch must have one number of rows, not "
            f"{sorted(found)}."
        )
    pairs = zip(leaves, lengths, strict=True)
    own = (leaf if length is None else _sliced(leaf, start, end) for leaf, length in pairs)
    return tuple(unflatten_tree(structure, own))


def _is_flat_list(tree: object) -> bool:
    return isinstance(tree, list) and all(_length(item) is None for item in tree)


def _has_columns(items: list[Any], rows: int) -> bool:
    return all(_length(item) == rows for item in items)


def _length(part: Any) -> int | None:
    if isinstance(part, list):
        return len(part)
    shape = _indexable(part).shape if is_array(part) else ()
    return shape[0] if shape else None


def _indexable(array: Any) -> Any:
    return array if hasattr(array, "shape") and hasattr(array, "__getitem__") else snapshot(array)


def _sliced(part: Any, start: int, end: int) -> Any:
    rows = part if isinstance(part, list) else _indexable(part)
    return getattr(rows, "iloc", rows)[start:end]
