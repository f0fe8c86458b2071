"""`x.at[index].set(v)` and `.add(v)`: assignment that makes a changed copy."""

import operator
from typing import NamedTuple

import numpy as np

from dlplugins.core.errors import DTypeError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_node, as_value
from dlplugins.graph.op_types import Primitive, promoted
from dlplugins.graph.spec import INT64, Spec, Value, spec_of
from dlplugins.ops.elementwise import cast
from dlplugins.ops.indexing import gather, scatter
from dlplugins.ops.shapes import broadcast, positions, reshape, shape_of


def _last_writers(places: Value, size: int) -> Value:
    writers = np.full(size, -1)
    writers[places] = np.arange(len(places))
    return writers


# For each of `size` elements, the last position in `places` that names it, or -1.
last_writers = Primitive("last_writers", _last_writers, lambda places, size: Spec((size,), INT64))


class _Selection(NamedTuple):
    x: Node
    key: object

    def _flat(self, values: object) -> tuple[Value, Value]:
        """The flat positions that the key picks, and a value for each."""
        places, values = as_node(positions(self.x, shape=self.x.shape))[self.key], as_value(values)
        shape = shape_of(values)
        while len(shape) > places.ndim and shape[0] == 1:
            shape = shape[1:]
        values = reshape(cast(values, self.x.dtype), shape=shape)
        return places.ravel(), broadcast(values, shape=places.shape).ravel()

    def set(self, values: object) -> Value:
        """As `x[key] = values`: where the key repeats an element, the last value wins."""
        places, values = self._flat(values)
        if not places.size:
            return self.x
        writers = last_writers(places, size=self.x.size).reshape(self.x.shape)
        return np.where(writers >= 0, gather(values, np.maximum(writers, 0)), self.x)

    def add(self, values: object) -> Value:
        """As `np.add.at(x, key, values)`: where the key repeats an element, the values add up."""
        dtype = promoted(self.x.spec, spec_of(as_value(values)))
        if not np.can_cast(dtype, self.x.dtype, "same_kind"):
            raise DTypeError(f"Cannot add {dtype} values into a layer of {self.x.dtype}.")
        places, values = self._flat(values)
        return self.x + scatter(values, places, shape=(self.x.size,)).reshape(self.x.shape)


@implements(operator.setitem)
class _Indexer:
    def __init__(self, x: Node) -> None:
        self._x = x

    def __getitem__(self, key: object) -> _Selection:
        return _Selection(self._x, key)
