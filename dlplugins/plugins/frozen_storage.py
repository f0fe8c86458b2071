"""When a frozen weight is stored in few bits.

That rounds it for good. So it happens by itself only before training starts, and a weight that is
frozen for a step at a time, or that follows another as an average, loses nothing.
"""

from typing import Any, NamedTuple, get_args

import numpy as np

from dlplugins.core.errors import ArgumentError, UnsupportedError
from dlplugins.graph.cell import is_tracing
from dlplugins.graph.spec import FLOAT32, Spec
from dlplugins.graph.storage import Storage


class FrozenStorage(NamedTuple):
    storage: Storage
    chosen_at: int
    """The context's step then."""

    @classmethod
    def checked(cls, storage: Storage, spec: Spec, hp: Any) -> "FrozenStorage":
        if storage not in get_args(Storage):
            known = ", ".join(map(repr, get_args(Storage)))
            raise ArgumentError(f"A weight's storage is one of {known}, and not {storage!r}.")
        fits = len(spec.shape) >= 1 if storage == "bfloat16" else len(spec.shape) == 2
        if spec.dtype != FLOAT32 or not (fits and spec.size):
            kind = "array" if storage == "bfloat16" else "matrix"
            raise ArgumentError(
                f"Only a float32 {kind} can be stored as {storage}, and not {spec}."
            )
        if not hp.executor.backend.reads_narrow_cells:
            raise UnsupportedError(f"`Cuda` has no code for a weight that is stored as {storage}.")
        return cls(storage, _step_of(hp))

    def applies_now(self, hp: Any) -> bool:
        return not is_tracing() and _step_of(hp) == self.chosen_at


def _step_of(hp: Any) -> int:
    return int(np.asarray(hp.step))
