"""`Dataset`: arrays that are checked once, and then served in batches."""

import math
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from dlplugins.core.errors import DataError, DLPluginsError
from dlplugins.graph.arrays import Array, snapshot
from dlplugins.nn.convolution import positive

# Arrays are scanned in pieces of about this size, so that one may be larger than memory.
_PIECE_BYTES = 1 << 24


def _pieces(array: Array) -> Iterator[tuple[int, Array]]:
    rows = max(1, _PIECE_BYTES * len(array) // max(array.nbytes, 1))
    return ((start, array[start : start + rows]) for start in range(0, len(array), rows))


def _first_text_or_gap(given: Any) -> tuple[tuple[int, ...], object] | None:
    for position, item in np.ndenumerate(np.asarray(given, object)):
        if not isinstance(item, int | float | np.number | np.bool_):
            return position, item
    return None


def _place(given: Any, title: str, position: tuple[int, ...]) -> str:
    if hasattr(given, "columns"):
        return f"row {position[0]}, column {given.columns[position[1]]!r} of {title}"
    within = (
        ""
        if len(position) < 2
        else f", column {position[1]}"
        if len(position) == 2
        else f", at {list(position[1:])}"
    )
    name = getattr(given, "name", None)
    return f"row {position[0]}{within} of {title}" + (f" ({name!r})" if name is not None else "")


def _checked(given: Any, title: str) -> Array:
    """Arrays are used where they lie. Anything else is converted."""
    if np.ma.is_masked(given):
        raise DataError(
            f"A value is missing in {_place(given, title, tuple(np.argwhere(given.mask)[0]))}."
        )
    try:
        array = (
            given
            if isinstance(given, np.ndarray) and given.dtype.kind in "fiub"
            else np.asarray(snapshot(given))
        )
    except DLPluginsError as error:
        position, item = _first_text_or_gap(given) or ((), None)
        if not position:
            raise DataError(f"Cannot use {title}. {error}") from None
        if isinstance(item, list | tuple | np.ndarray):
            shapes = [np.shape(np.asarray(row, object)) for row in given]
            odd = next((at for at, shape in enumerate(shapes) if shape != shapes[0]), 0)
            raise DataError(
                f"Row {odd} of {title} has the shape {shapes[odd]}, but row 0 has {shapes[0]}."
            ) from None
        advice = " Encode it, as with `np.unique(labels, return_inverse=True)`." * isinstance(
            item, str | bytes
        )
        raise DataError(
            f"Expected a number in {_place(given, title, position)}, not {item!r}.{advice}"
        ) from None
    if not array.ndim:
        raise DataError(f"Cannot use {title}: it has no rows.")
    for start, piece in _pieces(array) if array.dtype.kind == "f" else ():
        if np.isnan(piece).any():
            row, *rest = map(int, np.argwhere(np.isnan(piece))[0])
            raise DataError(
                f"A value is missing (NaN) in {_place(given, title, (start + row, *rest))}."
            )
    return np.asarray(array)


def digest(arrays: Iterable[Array], running: int = 0) -> int:
    """A checksum of shapes, dtypes and values."""
    for array in arrays:
        running = zlib.crc32(f"{array.dtype.name}{array.shape}".encode(), running)
        for _, piece in _pieces(np.atleast_1d(array)):
            running = zlib.crc32(
                np.ascontiguousarray(piece, piece.dtype.newbyteorder("<")).data, running
            )
    return running


class Dataset:
    """Rows of arrays, lists, pandas objects or memory-mapped files. The last one is the target.

    Iterating gives a tuple of arrays for each batch, the short last one included. With `shuffle`,
    each pass has a new order, which follows `seed`; in a trainer, with none, it follows `hp`'s.
    """

    def __init__(
        self,
        *arrays: Any,
        batch_size: int = 32,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
    ) -> None:
        self.arrays = tuple(_checked(given, f"array {at}") for at, given in enumerate(arrays))
        lengths = [len(array) for array in self.arrays]
        if len(set(lengths)) > 1:
            counts = ", ".join(f"array {at} has {length}" for at, length in enumerate(lengths))
            raise DataError(f"The arrays must have the same number of rows, but {counts}.")
        tables = [given for given in arrays if hasattr(given, "iloc")]
        if any(
            not t.index.equals(tables[0].index) and set(t.index) == set(tables[0].index)
            for t in tables
        ):
            raise DataError(
                "The pandas objects have the same rows in different orders. Align them with `.loc`."
            )
        self.rows, self.batch_size = (lengths or [0])[0], positive("batch_size", batch_size)
        self.shuffle, self.seed, self.drop_last = shuffle, seed, drop_last
        if not len(self):
            raise DataError(f"The dataset is empty: it has {self.rows} rows, and so no batch.")
        self._passes = 0

    def __len__(self) -> int:
        """The number of batches."""
        return (
            self.rows // self.batch_size
            if self.drop_last
            else math.ceil(self.rows / self.batch_size)
        )

    def __iter__(self) -> Iterator[tuple[Array, ...]]:
        self._passes += 1
        return self.batches(self._passes - 1, None)

    def batches(self, turn: int, default_seed: int | None) -> Iterator[tuple[Array, ...]]:
        """One pass. Its order depends on the seed and on `turn` alone."""
        seed = default_seed if self.seed is None else self.seed
        order = None
        if self.shuffle:
            order = np.random.default_rng(None if seed is None else [seed, turn]).permutation(
                self.rows
            )
        for start in range(0, len(self) * self.batch_size, self.batch_size):
            rows = slice(start, start + self.batch_size)
            yield tuple(
                [
                    array[rows].copy() if order is None else array[order[rows]]
                    for array in self.arrays
                ]
            )

    @cached_property
    def fingerprint(self) -> str:
        options = (self.batch_size, bool(self.shuffle), self.seed, bool(self.drop_last))
        return f"Dataset{options} {digest(self.arrays):08x}"


def fingerprint(data: Any) -> str:
    """What can be known of `data` without iterating, which might move its own shuffling on."""
    if isinstance(data, Dataset):
        return data.fingerprint
    if isinstance(data, list | tuple):
        return (
            f"batches {digest(np.asarray(snapshot(part)) for batch in data for part in batch):08x}"
        )
    return f"{type(data).__name__} of {len(data) if hasattr(data, '__len__') else 'unknown length'}"
