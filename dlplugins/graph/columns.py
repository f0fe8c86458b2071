"""Tables are matched by the names of their columns, to those that a model was first trained on."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from dlplugins.core.errors import DataError
from dlplugins.core.trees import assemble, children

Names = list[str | int]
Columns = dict[str, Names]
"""By place: `input 0`, `input 1.prices`, `target`."""

COLUMNS = "_model_columns"
"""The entry of `vars(model)` that holds its `Columns`."""
_NAMES_SHOWN = 8


def names_of(table: object) -> Names | None:
    """None for anything but a table."""
    if len(getattr(table, "shape", ())) != 2 or not hasattr(table, "columns"):
        return None
    return [_plain(name) for name in getattr(table, "column_names", table.columns)]


def _plain(name: object) -> str | int:
    if isinstance(name, tuple):
        return "/".join(map(str, name))
    return int(name) if isinstance(name, Integral) else str(name)


def columns_of(model: object) -> Columns:
    """A copy of what it remembers."""
    return dict(vars(model).get(COLUMNS, ()))


def remember_columns(model: object, columns: Columns) -> None:
    if not columns:
        vars(model).pop(COLUMNS, None)
    elif columns != vars(model).get(COLUMNS):
        vars(model)[COLUMNS] = dict(columns)


def places(count: int, has_target: bool) -> list[str]:
    return [f"input {at}" for at in range(count - has_target)] + ["target"] * has_target


def order_of(names: Names | None, place: str, known: Columns) -> list[int] | None:
    """Where each known column is among `names`, or None to leave them. New places join `known`."""
    if names is None or (wanted := known.setdefault(place, names)) == names:
        return None
    given, expected = set(names), set(wanted)
    if given.isdisjoint(expected) and (_is_unnamed(names) or _is_unnamed(wanted)):
        return None
    lacked, added = [x for x in wanted if x not in given], [x for x in names if x not in expected]
    differences = {"lacks": lacked, "also has": added}
    faults = [f"{verb} {_listed(odd)}" for verb, odd in differences.items() if odd]
    if not faults and max(len(names), len(wanted)) > len(given):
        repeated = [name for name in given if max(names.count(name), wanted.count(name)) > 1]
        faults = [f"cannot be put in their order, since {_listed(repeated)} names several"]
    if faults:
        raise DataError(
            f"The model's {place} has the columns {_listed(wanted)}, but this table "
            f"{' and '.join(faults)}. To go by position, pass `table.to_numpy()`."
        )
    positions = {name: at for at, name in enumerate(names)}
    return [positions[name] for name in wanted]


def _is_unnamed(names: Names) -> bool:
    """A table that is made from an array has its columns numbered."""
    return names == list(range(len(names)))


def _listed(names: Names) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more


def matched(tree: Any, place: str, known: Columns) -> Any:
    """`tree` with its tables' columns in the known order: the same object, if they are already."""
    if type(tree) is np.ndarray:
        return tree
    if (names := names_of(tree)) is not None:
        order = order_of(names, place, known)
        if order is None:
            return tree
        if hasattr(tree, "iloc"):
            return tree.iloc[:, order]
        return tree.select([names[at] for at in order])
    if isinstance(tree, list) and tree and _is_row(tree[0]) and _is_row(tree[-1]):
        return tree
    parts = children(tree) or {}
    # A list of tables, one for each row, is longer in one batch than in another.
    alike = isinstance(tree, list) and len({frozenset(names_of(x) or ()) for x in tree}) == 1
    new = [matched(part, f"{place}.{0 if alike else key}", known) for key, part in parts.items()]
    if all(a is b for a, b in zip(new, parts.values(), strict=True)):
        return tree
    return assemble(type(tree), parts, new)


def _is_row(item: object) -> bool:
    """Long lists of numbers and words are not searched for tables."""
    if isinstance(item, list):
        return all(map(_is_row, item[:1]))
    return isinstance(item, int | float | str)


def matched_batch(
    batch: Sequence[object], known: Columns, has_target: bool = True
) -> tuple[Any, ...]:
    pairs = zip(batch, places(len(batch), has_target), strict=True)
    return tuple([matched(part, place, known) for part, place in pairs])


def require_same_order(table: object, place: str, seen: Columns) -> None:
    """For a plain call, where a table is taken by position, and may have been reordered on purpose."""
    names = names_of(table)
    first = seen.setdefault(place, names) if names else None
    if names and first and first != names and set(first) == set(names):
        raise DataError(
            f"This table has its columns in the order {_listed(names)}, but an earlier call gave "
            f"{_listed(first)}. Put them in that order or, to go by position, pass `.to_numpy()`."
        )


def matched_inputs(model: object, inputs: Sequence[object]) -> Sequence[Any]:
    """A model's arguments, with their tables' columns in the order that a trainer first gave them."""
    known = columns_of(model)
    for at, each in enumerate(inputs):
        if f"input {at}" not in known:
            require_same_order(each, f"call {at}", known)
    remember_columns(model, known)
    return matched_batch(inputs, known, has_target=False)
