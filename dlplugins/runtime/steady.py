"""The weights that a prediction only reads, so that its code can keep what it derives from them."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from dlplugins.backends.interface import new_version
from dlplugins.graph.arrays import Array
from dlplugins.graph.cell import Cell
from dlplugins.graph.locking import clock, in_order
from dlplugins.graph.spec import FLOAT32
from dlplugins.graph.storage import unpacked_spec

_FEWEST_BYTES = 32 << 10
_FEWEST_HALVED_BYTES = 256 << 10
_SAMPLE = 256


class SteadyCells:
    def __init__(self, inputs: dict[Cell, int], writes: Collection[Cell]) -> None:
        """`inputs` has the position of each cell that is read."""
        arrays = {
            cell: x
            for cell in inputs
            if cell not in writes and unpacked_spec(x := cell.layout.value).shape
        }
        nbytes = {cell: spec.size * spec.dtype.itemsize for cell, spec in arrays.items()}
        cells = list(arrays) if sum(nbytes.values()) >= _FEWEST_BYTES else []
        large = (cell for cell in cells if nbytes[cell] >= _FEWEST_HALVED_BYTES)
        self._halved = [x for x in large if _is_widened(x.stored()) and x.stored().any()]
        self.positions = tuple(inputs[cell] for cell in cells)
        self.halved = tuple(inputs[cell] for cell in self._halved)
        """Those whose values bfloat16 holds exactly, as after loading such a file."""
        self.are_halved = True
        """Once they are not, the code must be made again."""
        self._clock = clock(in_order(cell.domain for cell in cells), "commits")
        self._seen_at, self._version = self._clock(), new_version()

    def version(self) -> Array:
        """Of their values. Ask whenever someone else has committed to any cell of the call."""
        if self._seen_at != (commits := self._clock()):
            self.allows([cell.stored() for cell in self._halved])
            self._seen_at, self._version = commits, new_version()
        return self._version

    def allows(self, values: Sequence[Any]) -> bool:
        """Whether the code serves these values of the `halved` cells."""
        self.are_halved = self.are_halved and all(map(_is_widened, values))
        return self.are_halved


def _is_widened(array: Array) -> bool:
    if type(array) is not np.ndarray or array.dtype != FLOAT32:
        return False
    bits = array.reshape(-1).view(np.uint32)
    return not any(np.bitwise_or.reduce(part) & 0xFFFF for part in (bits[:_SAMPLE], bits))
