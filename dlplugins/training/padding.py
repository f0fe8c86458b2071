"""Rows of different lengths: stored end to end, and padded a batch at a time."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from dlplugins.core.errors import ArgumentError, DataError, DLPluginsError
from dlplugins.graph.arrays import Array, is_array, snapshot

Number = int | float | np.number[Any] | np.bool_
PadValue = Number | Sequence[Number | None] | Array | None


@dataclass(frozen=True, eq=False, repr=False)
class Ragged:
    """Like a list of arrays that differ in their first axis. Selections share its `values`."""

    values: Array
    starts: Array
    lengths: Array
    pad: Number = 0
    is_mask: bool = False
    """If so, no `pad_value` applies to it."""

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: Any) -> Any:
        starts, lengths = self.starts[rows], self.lengths[rows]
        if np.ndim(starts):
            return replace(self, starts=starts, lengths=lengths)
        return self.values[starts : starts + lengths]

    def __repr__(self) -> str:
        return f"<{len(self)} ragged rows of {self.values.dtype}, padded with {self.pad}>"

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    @property
    def varies(self) -> bool:
        return bool((self.lengths != self.lengths[:1]).any())

    def width(self, rows: Array | slice) -> int:
        """At least 1, since many operations refuse an empty axis."""
        return int(self.lengths[rows].max(initial=1))

    def padded(self, rows: Array | slice, extra: int = 0) -> Array:
        """A new array of those rows, `extra` places longer than the longest."""
        lengths, places = self.lengths[rows], np.arange(self.width(rows) + extra)
        is_token: Array = places < lengths[:, None]
        if self.is_mask:
            return is_token
        sources = (self.starts[rows][:, None] + places)[is_token]
        batch = np.full(is_token.shape + self.values.shape[1:], self.pad, self.values.dtype)
        batch[is_token] = self.values.take(sources, 0)
        return batch

    def contents(self) -> list[Array]:
        """All that decides its batches."""
        shifts, values = self.starts - _starts(self.lengths), self.values
        if shifts.any() or self.lengths.sum() != len(values):  # It is a selection.
            values = values[np.repeat(shifts, self.lengths) + np.arange(self.lengths.sum())]
        return [values, self.lengths, np.array(self.pad, values.dtype)]


def token_mask(rows: object) -> Ragged:
    """An array for a `Dataset` that is True where `rows` has a token, and False in the padding.

    It goes by the rows' lengths, so it is right whatever `pad_value` is.
    """
    if isinstance(rows, Ragged):
        lengths = rows.lengths
    elif (listed := _sequences_in(rows)) is not None:
        lengths = _lengths(listed, "the rows given to `token_mask`")
    else:
        raise DataError(
            "`token_mask` takes rows that are not yet padded, such as a list of lists, and this "
            f"{type(rows).__name__} does not hold any."
        )
    ones = np.broadcast_to(True, int(lengths.sum()))
    return Ragged(ones, _starts(lengths), lengths, False, is_mask=True)


def with_ragged(columns: Sequence[object], pad_value: PadValue) -> list[object]:
    """Each column that has a pad value and a sequence in each row becomes a `Ragged`."""
    is_each = isinstance(pad_value, list | tuple) or getattr(pad_value, "ndim", 0) > 0
    given: Any = pad_value
    pads = list(given) if is_each else [pad_value] * len(columns)
    if len(pads) != len(columns):
        raise ArgumentError(
            f"`pad_value` has {len(pads)} values, but there are {len(columns)} arrays. Give one "
            "number, or one for each array, with None for any that is not to be padded."
        )
    found = [
        _column(column, pad, f"array {at}")
        for at, (column, pad) in enumerate(zip(columns, pads, strict=True))
    ]
    if not is_each and pad_value:
        _require_no_mask(found)
    return found


def _require_no_mask(columns: list[object]) -> None:
    """A tokenizer's mask that was padded with its pad token would hide nothing."""
    ragged = {at: x for at, x in enumerate(columns) if isinstance(x, Ragged) and not x.is_mask}
    for at, column in ragged.items() if len(ragged) > 1 else ():
        if column.varies and (column.values == 1).all():
            raise ArgumentError(
                f"Array {at} is all ones, like a mask, but `pad_value` would pad it with "
                f"{column.pad}. Give a value for each array, with 0 for a mask."
            )


def _column(given: object, pad: object, title: str) -> object:
    if pad is None:
        return given
    number = pad[()] if isinstance(pad, np.ndarray) else pad
    if not isinstance(number, int | float | np.integer | np.floating | np.bool_):
        raise ArgumentError(f"`pad_value` must be a number, or one for each array, not {pad!r}.")
    if isinstance(given, Ragged):
        column = given
    elif (rows := _sequences_in(given)) is not None:
        lengths = _lengths(rows, title)
        values = _joined(rows, title) if lengths.any() else _no_values(rows, number)
        column = Ragged(values, _starts(lengths), lengths)
        _require_no_nan(column, title)
    else:
        return given
    if column.is_mask:
        return column
    if _holds(column.values.dtype, number):
        return replace(column, pad=number)
    if not column.varies and column.lengths.all():  # Such as features, which are never padded.
        return column
    raise ArgumentError(
        f"The `pad_value` {number} does not fit {title}, whose dtype is {column.values.dtype}. "
        "Convert the rows, or give a value for each array."
    )


def _holds(dtype: np.dtype[Any], number: Number) -> bool:
    """Floats may round it, but not to infinity."""
    value: Any = number.item() if isinstance(number, np.generic) else number
    if dtype.kind == "f":
        return not float(np.finfo(dtype).max) < abs(value) < np.inf
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool(low <= value <= high and value == int(value))


def _is_sequence(row: object) -> bool:
    return isinstance(row, list | tuple | range) or (is_array(row) and getattr(row, "ndim", 1) > 0)


def _sequences_in(given: object) -> Sequence[Any] | None:
    """Its rows, unless it is rectangular by its type or holds single numbers."""
    rows: Sequence[Any] = ()
    if isinstance(given, Sequence):
        rows = given
    elif is_array(given) and getattr(given, "ndim", 1) == 1:
        with suppress(TypeError, ValueError, RuntimeError):  # `Dataset` says what is wrong.
            items = np.asarray(given)
            rows = items.tolist() if items.dtype.kind == "O" and items.ndim == 1 else ()
    return rows if any(map(_is_sequence, rows)) else None


def _starts(lengths: Array) -> Array:
    starts: Array = np.cumsum(lengths) - lengths
    return starts


def _lengths(rows: Sequence[Any], title: str) -> Array:
    for at, row in enumerate(rows):
        if not _is_sequence(row):
            raise DataError(
                f"Expected a sequence in row {at} of {title}, like the others, not {row!r}."
            )
    return np.fromiter(map(len, rows), np.int64, len(rows))


def _no_values(rows: Sequence[Any], pad: Number) -> Array:
    """Empty lists have no dtype of their own."""
    return snapshot(next(filter(is_array, rows), np.array([pad])[:0]))


def _joined(rows: Sequence[Any], title: str) -> Array:
    if all(type(row) is list for row in rows):
        with suppress(DLPluginsError):  # The slower way finds the row at fault.
            return snapshot(list(chain.from_iterable(rows)))
    arrays = {at: _numbers(row, f"row {at} of {title}") for at, row in enumerate(rows) if len(row)}
    first, model = next(iter(arrays.items()))
    for at, array in arrays.items():
        if array.shape[1:] != model.shape[1:]:
            raise DataError(
                f"Row {at} of {title} has the shape {array.shape}, but row {first} has "
                f"{model.shape}. Only the first axis of a row is padded."
            )
    return np.concatenate(list(arrays.values()))


def _numbers(row: object, place: str) -> Array:
    if type(row) is np.ndarray and row.dtype.kind in "fiubc":
        return row
    try:
        return snapshot(row)
    except DLPluginsError as error:
        raise DataError(f"Cannot use {place}. {error}") from None


def _require_no_nan(column: Ragged, title: str) -> None:
    values = column.values
    if values.dtype.kind == "f" and np.isnan(values.min(initial=0)):
        at, *within = np.argwhere(np.isnan(values))[0].tolist()
        row = int(np.searchsorted(column.starts, at, "right")) - 1
        position = [at - int(column.starts[row]), *within]
        raise DataError(f"A value is missing (NaN) in row {row}, at {position} of {title}.")
