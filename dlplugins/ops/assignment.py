"""`x.at[index].set(v)`, `.add`, `.max` and `.min`: assignment that makes a changed copy."""

import operator
from typing import Any, NamedTuple

import numpy as np

from dlplugins.core.errors import DTypeError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_value
from dlplugins.graph.op_types import Composite, identity, promoted
from dlplugins.graph.spans import whole
from dlplugins.graph.spec import Shape, Value, spec_of
from dlplugins.ops.elementwise import cast
from dlplugins.ops.indexing import Pattern, index, parsed, scatter, scatter_set
from dlplugins.ops.row_extremes import row_extremes
from dlplugins.ops.shapes import broadcast, positions, reshape, shape_of


def by_rows(
    x: Value, values: Value, *indices: Value, shape: Shape, pattern: Pattern, place: int
) -> tuple[Value, Value, Value]:
    """`x` as rows of the last axes that the key takes whole; the rows it picks; a value for each."""
    kept = len(shape)
    while kept and pattern[kept - 1] == whole(shape[kept - 1]):
        kept -= 1
    leading, row = shape[:kept], shape[kept:]
    numbered = positions(x, shape=leading)
    places = index(numbered, *indices, shape=leading, pattern=pattern[:kept], place=place)
    given = shape_of(values)
    while len(given) > places.ndim + len(row) and given[0] == 1:
        given = given[1:]
    values = broadcast(reshape(values, shape=given), shape=places.shape + row)
    rows = reshape(x, shape=(numbered.size, *row))
    return rows, reshape(places, shape=(places.size,)), reshape(values, shape=(places.size, *row))


@Composite
def _with_set(x: Value, values: Value, *indices: Value, **key: Any) -> Value:
    rows, places, values = by_rows(x, values, *indices, **key)
    if not places.size:
        return x
    is_distinct = all(spec_of(each).size == 1 for each in indices)
    return reshape(scatter_set(rows, values, places, is_distinct=is_distinct), shape=x.shape)


@Composite
def _with_added(x: Value, values: Value, *indices: Value, **key: Any) -> Value:
    rows, places, values = by_rows(x, values, *indices, **key)
    return reshape(rows + scatter(values, places, shape=rows.shape), shape=x.shape)


@Composite
def _with_extreme(x: Value, values: Value, *indices: Value, greatest: bool, **key: Any) -> Value:
    rows, places, values = by_rows(x, values, *indices, **key)
    if not values.size:
        return x
    is_distinct = all(spec_of(each).size == 1 for each in indices)
    found = row_extremes(rows, values, places, greatest=greatest, is_distinct=is_distinct)
    return reshape(found, shape=x.shape)


ASSIGNMENTS = (_with_set, _with_added)


def rows_set(new: Node, old: Node | None) -> list[Node]:
    """The values that were assigned to `old` to make `new`, if that is all that was done."""
    found: list[Node] = []
    while new.op in (_with_set, identity):
        found += new.operands[1:2]
        new = new.operands[0]
    return found if new is old else []


class _Selection(NamedTuple):
    x: Value
    key: object

    def _changed(self, op: Composite, values: object, **own: object) -> Value:
        indices, params = parsed(self.x.shape, self.key)
        return op(self.x, cast(as_value(values), self.x.dtype), *indices, **own, **params)

    def _combined(self, verb: str, op: Composite, values: object, **own: object) -> Value:
        dtype = promoted(spec_of(self.x), spec_of(as_value(values)))
        if not np.can_cast(dtype, self.x.dtype, "same_kind"):
            raise DTypeError(f"Cannot {verb} {dtype} values into a layer of {self.x.dtype}.")
        return self._changed(op, values, **own)

    def set(self, values: object) -> Value:
        """As `x[key] = values`: where the key repeats an element, the last value wins."""
        return self._changed(_with_set, values)

    def add(self, values: object) -> Value:
        """As `np.add.at(x, key, values)`: where the key repeats an element, the values add up."""
        return self._combined("add", _with_added, values)

    def max(self, values: object) -> Value:
        """As `np.maximum.at(x, key, values)`."""
        return self._combined("merge", _with_extreme, values, greatest=True)

    def min(self, values: object) -> Value:
        """As `np.minimum.at(x, key, values)`."""
        return self._combined("merge", _with_extreme, values, greatest=False)


@implements(operator.setitem)
class _Indexer:
    def __init__(self, x: Value) -> None:
        self._x = x

    def __getitem__(self, key: object) -> _Selection:
        return _Selection(self._x, key)


def at(x: object) -> Any:
    """`x.at`, for code that is given an array at some runs and a node at others, as an optimizer is."""
    return _Indexer(as_value(x))
