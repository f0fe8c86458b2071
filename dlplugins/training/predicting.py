"""A model's outputs for every row of a `Dataset`, in the order in which the rows were given."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError, UnsupportedError
from dlplugins.core.trees import flatten_tree, unflatten_tree
from dlplugins.graph.arrays import Array
from dlplugins.graph.columns import columns_of
from dlplugins.graph.spec import Shape
from dlplugins.nn.model import Model
from dlplugins.training.dataset import Dataset, extras_of, gathered, has_own_batches, sample_of
from dlplugins.training.ordering import sorted_by_length
from dlplugins.training.padding import Ragged
from dlplugins.training.transforming import takes

Rows = Array | slice


def predictions(
    model: Model, predict: Callable[[Any], Any], data: Dataset, size: int, has_target: bool | None
) -> Any:
    if has_own_batches(data):
        raise UnsupportedError(
            f"`predict` cannot tell the order of the rows of a {type(data).__name__}, which makes "
            "its own batches. Pass the arrays, or call `hp.predict(model(x))` on each batch."
        )
    if has_target is None:
        has_target = _has_target(model, data)
    data = data.in_column_order(columns_of(model), has_target).for_evaluation()
    extras = extras_of(data)
    order = sorted_by_length(extras.lengths, data.rows)
    spans = [slice(at, min(at + size, data.rows)) for at in range(0, data.rows, size)]
    batches: list[Rows] = [span if order is None else order[span] for span in spans]

    def output_for(batch: tuple[Any, ...]) -> Any:
        parts = extras.transformed(batch, None, 0)
        return model(*parts[: len(parts) - has_target])

    outputs = []
    for span, rows in zip(spans, batches, strict=True):
        leaves, structure = flatten_tree(predict(output_for(gathered(data, rows))))
        for shape in map(np.shape, leaves):
            if shape[:1] != (span.stop - span.start,):
                raise ShapeError(
                    f"`predict` joins outputs by row, but {span.stop - span.start} rows gave one of "
                    f"shape {shape}. Write `hp.predict(model(x))`."
                )
        outputs.append(leaves)
    tokens = _Tokens(data, batches, output_for)
    joined = (
        _joined(parts, tokens.axes_of(number, parts), order)
        for number, parts in enumerate(zip(*outputs, strict=True))
    )
    return unflatten_tree(structure, joined)


def _has_target(model: Model, data: Dataset) -> bool:
    """Never a guess: a mask that was taken for the target would silently be left out."""
    ordered = data.in_column_order(columns_of(model), has_target=False).for_evaluation()
    count = len(extras_of(ordered).transformed(sample_of(ordered), None, 0))
    if count == 1:
        return False
    takes_all, takes_fewer = takes(model.forward, count), takes(model.forward, count - 1)
    if takes_all and takes_fewer:
        raise ArgumentError(
            f"The model takes {count - 1} or {count} inputs, so the last of this dataset's arrays "
            "may be an input or the target. Pass `has_target=True` or `has_target=False`."
        )
    return not takes_all


class _Tokens:
    """Finds the axes of an output that have a place for each token of a ragged array."""

    def __init__(self, data: Dataset, batches: list[Rows], output_for: Callable[..., Any]) -> None:
        self._data, self._first, self._output_for = data, batches[0], output_for
        ragged = (x for x in data.arrays if isinstance(x, Ragged))
        self._columns = list({x.lengths.tobytes(): x for x in ragged}.values())
        self._widths = {x: [x.width(rows) for rows in batches] for x in self._columns}

    def axes_of(self, number: int, parts: tuple[Array, ...]) -> dict[int, Array]:
        """For each such axis, the rows' lengths."""
        found = {}
        for axis in range(1, min(map(np.ndim, parts))):
            extents = [part.shape[axis] for part in parts]
            fitting = [x for x in self._columns if self._widths[x] == extents]
            if len(fitting) > 1 or len(set(extents)) == 1:  # As many classes as tokens, perhaps.
                fitting = [x for x in fitting if self._follows(number, axis, x)]
            if fitting:
                found[axis] = fitting[0].lengths
        return found

    def _follows(self, number: int, axis: int, column: Ragged) -> bool:
        for extra in (1, -1):  # The rows may be as long, or as short, as the model allows.
            with suppress(Exception):
                extent = self._shapes_when_resized(column, extra)[number][axis]
                return extent == self._widths[column][0] + extra
        return False

    def _shapes_when_resized(self, column: Ragged, extra: int) -> list[Shape]:
        """Layers know their shapes, so nothing is computed."""
        batch = list(gathered(self._data, self._first))
        for at, each in enumerate(self._data.arrays):
            if isinstance(each, Ragged) and np.array_equal(each.lengths, column.lengths):
                batch[at] = each.padded(self._first, extra)
        return [getattr(x, "shape", ()) for x in flatten_tree(self._output_for(tuple(batch)))[0]]


def _joined(parts: tuple[Array, ...], lengths: dict[int, Array], order: Array | None) -> Any:
    places = None if order is None else np.argsort(order)
    if not lengths and len({part.shape[1:] for part in parts}) == 1:
        whole = np.concatenate(parts)
        return whole if places is None else whole[places]
    rows = [row for part in parts for row in part]
    return list(_trimmed(rows if places is None else [rows[at] for at in places], lengths))


def _trimmed(rows: list[Array], lengths: dict[int, Array]) -> Iterator[Array]:
    for number, row in enumerate(rows):
        ends = (
            lengths[axis][number] if axis in lengths else None for axis in range(1, row.ndim + 1)
        )
        yield row[tuple(map(slice, ends))]
