"""The rows of a batch, `(*inputs, target)`, whose parts may be any trees of arrays and lists."""

from collections.abc import Sequence
from typing import Any

from dlplugins.core.errors import DataError
from dlplugins.core.trees import children, flatten_tree, unflatten_tree
from dlplugins.graph.arrays import is_array, snapshot


def rows_of(batch: Sequence[Any]) -> int:
    """By its target, or by its inputs if that has no rows."""
    target = batch[-1]
    if getattr(target, "ndim", 0):
        return int(target.shape[0])
    given, wanted = _first_with_rows(tuple(batch[:-1])), _first_with_rows((target,))
    rows = _length(given)
    # A list of arrays holds either a row in each, or a whole column, as loaders make them.
    if wanted is None or (isinstance(wanted, list) and rows and _has_columns(wanted, rows)):
        return 1 if rows is None else rows
    return _length(wanted) or 0


def rows_between(batch: Sequence[Any], start: int, end: int) -> tuple[Any, ...]:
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
    lengths = [_length(leaf) for leaf in leaves]
    if (found := {length for length in lengths if length is not None}) != {rows}:
        raise DataError(
            "To be shared out, the arrays of a batch must have one number of rows, not "
            f"{sorted(found)}."
        )
    pairs = zip(leaves, lengths, strict=True)
    own = (leaf if length is None else _sliced(leaf, start, end) for leaf, length in pairs)
    return tuple(unflatten_tree(structure, own))


def _first_with_rows(parts: tuple[Any, ...]) -> Any:
    trees = (flatten_tree(part, lambda t: isinstance(t, list) or _is_flat(t)) for part in parts)
    return next((x for leaves, _ in trees for x in leaves if _length(x) is not None), None)


def _is_flat(tree: Any) -> bool:
    """Whether it is a list or a tuple of single things, such as numbers or words."""
    return type(tree) in (list, tuple) and all(
        _length(item) is None and not children(item) for item in tree
    )


def _has_columns(items: list[Any], rows: int) -> bool:
    return all(_length(item) == rows for item in items)


def _length(part: Any) -> int | None:
    if isinstance(part, list | tuple):
        return len(part)
    shape = getattr(_indexable(part), "shape", ())
    return shape[0] if shape else None


def _indexable(part: Any) -> Any:
    is_usable = hasattr(part, "shape") and hasattr(part, "__getitem__")
    return snapshot(part) if is_array(part) and not is_usable else part


def _sliced(part: Any, start: int, end: int) -> Any:
    rows = _indexable(part)
    return getattr(rows, "iloc", rows)[start:end]
