"""The rows of a batch, `(*inputs, target)`, whose parts may be any trees of arrays and lists."""

from collections.abc import Sequence
from typing import Any

from dlplugins.core.errors import DataError
from dlplugins.core.trees import children, flatten_tree, unflatten_tree
from dlplugins.graph.arrays import is_array, snapshot

Batch = Sequence[object]
Metrics = dict[str, object]
Report = tuple[int, Metrics | None]
"""A batch's count of rows, and its metrics."""


def rows_of(batch: Batch) -> int:
    """By its target, or by its inputs if that has no rows."""
    target: Any = batch[-1]
    if getattr(target, "ndim", 0):
        return int(target.shape[0])
    given, wanted = _first_with_rows(batch[:-1]), _first_with_rows((target,))
    rows = _length(given)
    # A list of arrays holds either a row in each, or a whole column, as loaders make them.
    if wanted is None or (isinstance(wanted, list) and rows and _has_columns(wanted, rows)):
        return 1 if rows is None else rows
    return _length(wanted) or 0


def rows_between(batch: Batch, start: int, end: int) -> tuple[object, ...]:
    """Each part keeps its type. One that has no rows, such as a number, stays whole."""
    rows = rows_of(batch)

    def is_leaf(tree: object) -> bool:
        if not isinstance(tree, list) or len(tree) != rows:
            return _is_flat(tree) and (isinstance(tree, list) or _length(tree) == rows)
        if _has_columns(tree, rows) and not isinstance(tree[0], list):
            raise DataError(
                f"A batch of {rows} rows holds a list of {rows} arrays of as many rows, which "
                "could be shared out either way. Stack rows in an array, or put inputs in a tuple."
            )
        return True

    leaves, structure = flatten_tree(tuple(batch), is_leaf)
    if (found := {n for n in map(_length, leaves) if n is not None}) != {rows}:
        raise DataError(
            "To be shared out, the arrays of a batch must have one number of rows, not "
            f"{sorted(found)}."
        )
    own = (leaf if _length(leaf) is None else _sliced(leaf, start, end) for leaf in leaves)
    return tuple(unflatten_tree(structure, own))


def _first_with_rows(parts: Batch) -> object:
    trees = (flatten_tree(part, lambda t: isinstance(t, list) or _is_flat(t)) for part in parts)
    return next((x for leaves, _ in trees for x in leaves if _length(x) is not None), None)


def _is_flat(tree: object) -> bool:
    """Whether it is a list or a tuple of single things, such as numbers or words."""
    if type(tree) is not list and type(tree) is not tuple:
        return False
    return all(_length(item) is None and not children(item) for item in tree)


def _has_columns(items: list[object], rows: int) -> bool:
    return all(_length(item) == rows for item in items)


def _length(part: object) -> int | None:
    if isinstance(part, list | tuple):
        return len(part)
    shape = getattr(_indexable(part), "shape", ())
    return shape[0] if shape else None


def _indexable(part: object) -> Any:
    is_usable = hasattr(part, "shape") and hasattr(part, "__getitem__")
    return snapshot(part) if is_array(part) and not is_usable else part


def _sliced(part: object, start: int, end: int) -> object:
    rows = _indexable(part)
    return getattr(rows, "iloc", rows)[start:end]
