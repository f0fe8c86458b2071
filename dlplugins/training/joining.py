"""Joins the outputs, or the targets, of several batches into those of one."""

import math
import sys
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NoReturn

import numpy as np

from dlplugins.core.errors import DataError
from dlplugins.core.trees import assemble, children
from dlplugins.graph.arrays import Array, is_array

Join = Callable[[list[Array], int], object]
"""Joins arrays along an axis, though their other axes differ."""


class RaggedError(DataError):
    """Batches differ in more than their number of rows."""


def _refuse(arrays: list[Array], axis: int) -> NoReturn:
    shapes = list(dict.fromkeys(array.shape for array in arrays))
    raise RaggedError(f"the batches have shapes such as {shapes[0]} and {shapes[-1]}")


def joined(parts: Sequence[Any], rows: Sequence[int], ragged: Join = _refuse) -> object:
    """`parts` are trees of one structure, with `rows` in each. A number with no rows is averaged."""
    first = parts[0]
    if hasattr(first, "iloc"):
        return sys.modules["pandas"].concat(parts)
    if hasattr(first, "tocsr"):
        return sys.modules["scipy.sparse"].vstack(parts)
    if all(_lists_rows(part, count) for part, count in zip(parts, rows, strict=True)):
        try:
            arrays = list(map(np.asarray, parts))
        except ValueError:  # Each row has a length of its own.
            return list(chain(*parts))
        is_numbers = all(array.dtype.kind in "fiubc" for array in arrays)
        return _joined_arrays(arrays, rows, ragged) if is_numbers else list(chain(*parts))
    if (keys := children(first)) is not None:
        branches = [children(part) or {} for part in parts]
        if any(branch.keys() != keys.keys() for branch in branches):
            raise RaggedError("the batches differ in structure")
        columns = ([branch[key] for branch in branches] for key in keys)
        return assemble(type(first), keys, [joined(each, rows, ragged) for each in columns])
    if is_array(first) or isinstance(first, int | float):
        return _joined_arrays(list(map(np.asarray, parts)), rows, ragged)
    if any(part != first for part in parts):
        raise RaggedError(f"each batch has a {type(first).__name__} of its own")
    return first


def _lists_rows(part: object, rows: int) -> bool:
    if type(part) is tuple:
        return len(part) == rows and all(isinstance(x, int | float | str) for x in part)
    return isinstance(part, list) and len(part) == rows


def _joined_arrays(arrays: list[Array], rows: Sequence[int], ragged: Join) -> object:
    first, pairs = arrays[0], list(zip(arrays, rows, strict=True))
    if any(array.ndim != first.ndim for array in arrays):
        _refuse(arrays, 0)
    axis = next((at for at in range(first.ndim) if all(x.shape[at] == n for x, n in pairs)), None)
    # An output of (rows * tokens, classes) has rows too.
    is_flattened = first.ndim and len(set(rows)) == 1 and len(first) % max(rows[0], 1) == 0
    if axis is None and not is_flattened and all(x.shape == first.shape for x in arrays):
        is_constant = all(np.array_equal(array, first) for array in arrays)
        return first[()] if is_constant else np.average(arrays, 0, rows)
    axis = axis or 0
    return ragged(arrays, axis) if _ragged_axes(arrays, axis) else np.concatenate(arrays, axis)


def _ragged_axes(arrays: list[Array], axis: int) -> list[int]:
    extents = enumerate(zip(*(array.shape for array in arrays), strict=True))
    return [at for at, lengths in extents if at != axis and len(set(lengths)) > 1]


def by_token(arrays: list[Array], axis: int) -> list[Array]:
    """The arrays, with each place along the axes that differ made a row of its own."""
    spread = [axis, *_ragged_axes(arrays, axis)]

    def flat(array: Array) -> Array:
        moved = np.moveaxis(array, spread, range(len(spread)))
        shape = (math.prod(moved.shape[: len(spread)]), *[1] * (len(spread) - 1))
        folded = moved.reshape(shape + moved.shape[len(spread) :])
        return np.moveaxis(folded, range(len(spread)), spread)

    return list(map(flat, arrays))


def padded(arrays: list[Array], axis: int, label: int) -> list[Array]:
    """The arrays, made as long as the longest: integers by `label`, and all else by zeros."""
    longest = np.max([array.shape for array in arrays], axis=0)

    def extended(array: Array) -> Array:
        widths = [(0, (at != axis) * (longest[at] - n)) for at, n in enumerate(array.shape)]
        return np.pad(array, widths, constant_values=label if array.dtype.kind == "i" else 0)

    return list(map(extended, arrays))
