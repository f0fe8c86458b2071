"""`Dataset`: arrays that are checked once, and then served in batches."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self, TypeGuard, TypeVar

import numpy as np

from dlplugins.core.errors import ArgumentError, DataError, DLPluginsError
from dlplugins.graph.arrays import Array, is_masked, snapshot
from dlplugins.graph.columns import Columns, Names, names_of, order_of, places
from dlplugins.nn.convolution import positive
from dlplugins.training import transforming
from dlplugins.training.ordering import lengths_of, shuffled_by_length, sorted_by_length
from dlplugins.training.padding import PadValue, Ragged, with_ragged
from dlplugins.training.transforming import Transform

T = TypeVar("T")

# Arrays are scanned in pieces of about this size, so that one may be larger than memory.
_PIECE_BYTES = 1 << 24


def _pieces(array: Array) -> Iterator[tuple[int, Array]]:
    rows = max(1, _PIECE_BYTES * len(array) // max(array.nbytes, 1))
    return ((start, array[start : start + rows]) for start in range(0, len(array), rows))


def _place(given: object, title: str, position: Sequence[int]) -> str:
    row, *within = map(int, position)
    if hasattr(given, "columns") and within:
        return f"row {row}, column {given.columns[within[0]]!r} of {title}"
    if (name := getattr(given, "name", None)) is not None:
        title = f"{title} ({name!r})"
    if len(within) > 1:
        return f"row {row}, at {within} of {title}"
    return f"row {row}, column {within[0]} of {title}" if within else f"row {row} of {title}"


def _fault(given: Any, title: str) -> str | None:
    """Where data that is not an array of numbers first goes wrong."""
    try:
        items = np.asarray(given, object)
    except ValueError:  # Rows whose first axes agree, and whose later ones do not.
        return _odd_row(given, title)
    except (TypeError, RuntimeError):
        return _odd_row(given, title) if isinstance(given, list) else None
    for position, item in np.ndenumerate(items) if items.ndim else ():
        if isinstance(item, list | tuple | np.ndarray) and hasattr(given, "columns"):
            return (
                f"There is a sequence in {_place(given, title, position)}. Pass that column as an "
                "array of its own, with `pad_value`."
            )
        if isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0:
            return _odd_row(given, title)
        if not isinstance(item, int | float | np.number | np.bool_):
            fault = f"Expected a number in {_place(given, title, position)}, not {item!r}."
            hint = " Encode it, as with `np.unique(labels, return_inverse=True)`."
            return fault + hint * isinstance(item, str | bytes)
    return None


def _odd_row(given: Any, title: str) -> str | None:
    with suppress(ValueError, TypeError, RuntimeError):
        shapes = [tuple(np.shape(row)) for row in given]
        for row, shape in enumerate(shapes):
            if shape != shapes[0]:
                fault = f"Row {row} of {title} has the shape {shape}, but row 0 has {shapes[0]}."
                can_pad = bool(shape and shapes[0]) and (
                    shape[1:] == shapes[0][1:] or (0,) in (shape, shapes[0])
                )
                return fault + " To pad each batch to its longest row, pass `pad_value`." * can_pad
        if shapes[0] and getattr(given, "ndim", 0) == 1:
            return f"Each row of {title} is a sequence of its own. To join them, pass `pad_value`."
    return None


def as_array(given: object) -> Array:
    """Arrays are used where they lie. Anything else is converted."""
    is_usable = isinstance(given, np.ndarray) and given.dtype.kind in "fiubc"
    return np.asarray(given if is_usable else snapshot(given))


def _checked(given: Any, title: str) -> Array | Ragged:
    if isinstance(given, Ragged):
        return given
    if is_masked(given):
        position = np.argwhere(np.atleast_1d(given.mask))[0].tolist()
        raise DataError(f"A value is missing in {_place(given, title, position)}.")
    try:
        array = as_array(given)
    except DLPluginsError as error:
        raise DataError(_fault(given, title) or f"Cannot use {title}. {error}") from None
    if not array.ndim:
        raise DataError(f"Cannot use {title}: it has no rows.")
    for start, piece in _pieces(array) if array.dtype.kind in "fc" else ():
        if np.isnan(piece).any():
            row, *within = np.argwhere(np.isnan(piece))[0].tolist()
            place = _place(given, title, [start + row, *within])
            raise DataError(f"A value is missing (NaN) in {place}.")
    return array


def digest(arrays: Iterable[Array], running: int = 0) -> int:
    """A checksum of shapes, dtypes and values."""
    for array in arrays:
        running = zlib.crc32(f"{array.dtype.name}{array.shape}".encode(), running)
        for _, piece in _pieces(np.atleast_1d(array)):
            little_endian = np.ascontiguousarray(piece, piece.dtype.newbyteorder("<"))
            running = zlib.crc32(little_endian.data, running)
    return running


def digest_by_column(array: Array | Ragged, names: Names | None) -> int:
    """The same for a table whatever the order of its columns."""
    if isinstance(array, Ragged):
        return digest(array.contents())
    if names is None:
        return digest([array])
    order = sorted(range(len(names)), key=lambda at: ascii(names[at]))
    of_names = zlib.crc32(ascii(sorted(map(str, names))).encode())
    return digest((array[:, at] for at in order), of_names)


@dataclass(frozen=True, eq=False)
class Extras:
    """Kept apart from a dataset's attributes, since subclasses often have their own `transform`."""

    lengths: Array | None = None
    """Of the rows, if they are batched by length."""
    transform: Transform | None = None
    is_for_evaluation: bool = False

    def transformed(
        self, batch: tuple[Array, ...], entropy: list[int] | None, number: int
    ) -> tuple[Array, ...]:
        if self.transform is None:
            return batch
        rng = None if self.is_for_evaluation else transforming.generator_for(entropy, number)
        return transforming.transformed(self.transform, rng, batch)

    def to_compare(self) -> list[object]:
        """Empty if none is used, so that such a dataset still matches older checkpoints."""
        is_used = self.lengths is not None or self.transform is not None
        return [self.lengths is not None, self.transform, self.is_for_evaluation] * is_used


class Dataset:
    """Rows of arrays, lists, pandas objects or memory-mapped files. The last one is the target.

    Iterating gives a tuple of arrays for each batch, the short last one included. With `shuffle`,
    each pass has a new order, which follows `seed`; in a trainer, with none, it follows `hp`'s.

    With `pad_value`, a number or one for each array, rows may differ in length, and each batch is
    padded to its longest. `by_length` batches like lengths together, and shuffles by default.

    `transform(rng, *batch)` returns each batch as it is to be used. `rng` follows the seed, the pass
    and the batch's position. It is None in validation, evaluation and prediction.
    """

    _columns: tuple[Names | None, ...] = ()
    """For each array that came as a table, its columns."""
    _extras = Extras()

    def __init__(
        self,
        *arrays: object,
        batch_size: int = 32,
        shuffle: bool | None = None,
        seed: int | None = None,
        drop_last: bool = False,
        pad_value: PadValue = None,
        by_length: bool = False,
        transform: Transform | None = None,
    ) -> None:
        columns = enumerate(with_ragged(arrays, pad_value))
        self.arrays: tuple[Any, ...] = tuple(_checked(x, f"array {at}") for at, x in columns)
        self._columns = tuple(map(names_of, arrays))
        lengths = [len(array) for array in self.arrays]
        if len(set(lengths)) > 1:
            counts = ", ".join(f"array {at} has {length}" for at, length in enumerate(lengths))
            raise DataError(f"The arrays must have the same number of rows, but {counts}.")
        indexes = [x.index for x in arrays if hasattr(x, "iloc") and hasattr(x, "index")]
        if any(not each.equals(indexes[0]) and set(each) == set(indexes[0]) for each in indexes):
            raise DataError(
                "The pandas objects have the same rows in different orders. Align them with `.loc`."
            )
        self.rows, self.batch_size = (lengths or [0])[0], positive("batch_size", batch_size)
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise ArgumentError(f"`seed` must be a whole number or None, not {seed!r}.")
        self.seed = None if seed is None else int(seed)
        self.shuffle = bool(by_length if shuffle is None else shuffle)
        self.drop_last = bool(drop_last)
        if not self.rows:
            raise DataError("The dataset is empty: it has no rows.")
        if not len(self):
            raise DataError(
                f"The dataset is empty: `drop_last` drops all {self.rows} rows, "
                f"which are less than a batch of {self.batch_size}."
            )
        if transform is not None:
            transforming.require_transform(transform, len(arrays))
        if (
            by_length or transform is not None
        ):  # Or else its attributes are as checkpoints know them.
            self._extras = Extras(lengths_of(self.arrays) if by_length else None, transform)
        self._passes = 0

    def rewind(self) -> None:
        """Makes the next pass over it the first."""
        self._passes = 0

    def __len__(self) -> int:
        """The number of batches."""
        whole, rest = divmod(self.rows, self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[tuple[Array, ...]]:
        self._passes += 1
        return self.batches(self._passes - 1, None)

    def batches(self, turn: int, default_seed: int | None) -> Iterator[tuple[Array, ...]]:
        """One pass. Its order and its transform's draws depend on the seed and on `turn` alone."""
        seed = default_seed if self.seed is None else self.seed
        entropy = None if seed is None else [seed, turn]
        used, extras = min(len(self) * self.batch_size, self.rows), self._extras
        if not self.shuffle:
            order = sorted_by_length(extras.lengths, used)
        elif extras.lengths is None:
            order = np.random.default_rng(entropy).permutation(self.rows)
        else:
            order = shuffled_by_length(extras.lengths, self.batch_size, used, entropy)
        for number, start in enumerate(range(0, used, self.batch_size)):
            rows = slice(start, start + self.batch_size)
            batch = gathered(self, rows if order is None else order[rows])
            yield extras.transformed(batch, entropy, number)

    def for_evaluation(self) -> Self:
        """Itself, or a copy whose transform is given None for `rng`."""
        extras = self._extras
        if extras.transform is None or extras.is_for_evaluation:
            return self
        if not transforming.repeats(extras.transform, sample_of(self), is_training=False):
            raise DataError(
                "`transform` is random though `rng` is None, so it would augment validation, "
                "evaluation and prediction too. Draw only from `rng`."
            )
        twin: Self = copy(self)
        twin._extras = replace(extras, is_for_evaluation=True)
        return twin

    def in_column_order(self, known: Columns, has_target: bool = True) -> Self:
        """Itself, or a copy whose columns are in the known order."""
        named = dict(zip(places(len(self._columns), has_target), self._columns, strict=False))
        orders = {place: order_of(names, place, known) for place, names in named.items()}
        if not any(orders.values()):
            return self
        twin: Self = copy(self)
        pairs = zip(self.arrays, orders.values(), strict=True)
        twin.arrays = tuple(x if order is None else x.take(order, 1) for x, order in pairs)
        twin._columns = tuple(known[at] if orders[at] else names for at, names in named.items())
        return twin

    def names_of_columns(self) -> Sequence[Names | None]:
        """For each array. A subclass may have replaced those that were given."""
        is_intact = len(self._columns) == len(self.arrays)
        return self._columns if is_intact else [None] * len(self.arrays)


def extras_of(data: object) -> Extras:
    return data._extras if isinstance(data, Dataset) else Extras()  # noqa: SLF001


def gathered(data: Dataset, rows: Array | slice) -> tuple[Array, ...]:
    """A padded copy of those rows, before any transform."""
    is_view = isinstance(rows, slice)
    return tuple(
        [
            x.padded(rows) if type(x) is Ragged else x[rows].copy() if is_view else x[rows]
            for x in data.arrays
        ]
    )


def sample_of(data: Dataset) -> tuple[Array, ...]:
    return gathered(data, slice(data.batch_size))


def has_own_batches(data: Dataset) -> bool:
    return any(getattr(type(data), n) is not getattr(Dataset, n) for n in ("__iter__", "batches"))


def with_columns(data: T, known: Columns) -> T:
    return data.in_column_order(known) if isinstance(data, Dataset) else data


def require_batch(batch: object, number: int, name: str = "the data") -> None:
    if not isinstance(batch, tuple | list) or not batch:
        kind = "empty" if isinstance(batch, tuple | list) else type(batch).__name__
        raise DataError(
            f"Each batch must be a tuple, `(*inputs, target)`, but batch {number} of {name} is "
            f"{kind}. To batch arrays, write `Dataset(x, y)`."
        )


def require_batches(name: str, data: object, passes: int) -> None:
    """Refuses at once what can be seen to be wrong without iterating."""
    if hasattr(data, "shape") or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise DataError(
            f"`{name}` must give batches, and is {type(data).__name__}. Write `Dataset(x, y)`."
        )
    if isinstance(data, Iterator) and passes > 1:
        raise DataError(
            f"`{name}` is an iterator, which one epoch would use up. Pass a list or a `Dataset`."
        )
    if isinstance(data, tuple | list):
        if not data:
            raise DataError(f"`{name}` is empty: it has no batch.")
        for number, batch in enumerate(data):
            require_batch(batch, number, f"`{name}`")


def is_plain_dataset(data: object) -> TypeGuard[Dataset]:
    """Whether `batches` gives what iterating would. A subclass may have its own `__iter__`."""
    return isinstance(data, Dataset) and type(data).__iter__ is Dataset.__iter__


def as_numbers(leaf: object) -> Array:
    """Text, which the model itself encodes, counts by its bytes, and other objects by their type."""
    try:
        return np.asarray(snapshot(leaf))
    except DLPluginsError:
        is_table = isinstance(leaf, np.ndarray) or hasattr(leaf, "iloc")
        items = np.asarray(leaf, object).flat if is_table else [leaf]
        text = ascii([str(x) if isinstance(x, str) else type(x).__name__ for x in items])
        return np.frombuffer(text.encode(), np.uint8)
