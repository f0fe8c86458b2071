"""When a frozen weight is stored in few bits.

That rounds it for good. So it happens by itself only before training starts, and a weight that is
frozen for a step at a time, or that follows another as an average, loses nothing.
"""

from typing import Any, NamedTuple, get_args

import numpy as np

from dlplugins.core.errors import ArgumentError, UnsupportedError
from dlplugins.graph.cell import Setting, is_tracing, refuse_if_traced
from dlplugins.graph.spec import FLOAT32, Spec
from dlplugins.graph.storage import Storage, pack, storage_of, unpacked
from dlplugins.graph.waiting import holding


class _Choice(NamedTuple):
    storage: Storage
    step: int
    """The context's, when it was made."""


class FrozenStorage:
    """A part of every weight."""

    hp: Any
    source: Any
    spec: Spec
    _trainable: Setting[bool]
    _storage_choice: _Choice | None = None

    @property
    def storage(self) -> Storage | None:
        """The few bits in which it is stored, if it is. `data` is float32 all the same."""
        return storage_of(self.source.layout.get().dtype)

    @property
    def frozen_storage(self) -> Storage | None:
        """What `store_frozen_as` chose."""
        return self._storage_choice.storage if self._storage_choice else None

    @property
    def nbytes(self) -> int:
        stored: Spec = self.source.layout.get()
        return stored.size * stored.dtype.itemsize

    def store_frozen_as(self, storage: Storage | None) -> None:
        """Rounds it to that if it is frozen now, or is frozen or assigned before the next step.

        A checkpoint that is loaded into it while it is frozen is rounded too.
        """
        refuse_if_traced("choose a weight's storage")
        self._storage_choice = storage and _Choice(
            _checked(storage, self.spec, self.hp), self._step
        )
        self._store_again(self._storage_now())

    def _storage_now(self) -> Storage | None:
        chosen = self._storage_choice
        is_due = (
            chosen and not self._trainable.value and not is_tracing() and chosen.step == self._step
        )
        return self.frozen_storage if is_due else None

    def _store_again(self, storage: Storage | None) -> None:
        def store() -> None:
            value = np.asarray(unpacked(self.source.read()))
            self.source.write(pack(storage, value) if storage else value)

        if storage != self.storage:
            holding(self.source.domain.mutex, store)

    @property
    def _step(self) -> int:
        return int(np.asarray(self.hp.step))


def _checked(storage: Storage, spec: Spec, hp: Any) -> Storage:
    if storage not in get_args(Storage):
        known = ", ".join(map(repr, get_args(Storage)))
        raise ArgumentError(f"A weight's storage is one of {known}, and not {storage!r}.")
    fits = len(spec.shape) >= 1 if storage == "bfloat16" else len(spec.shape) == 2
    if spec.dtype != FLOAT32 or not (fits and spec.size):
        kind = "array" if storage == "bfloat16" else "matrix"
        raise ArgumentError(f"Only a float32 {kind} can be stored as {storage}, and not {spec}.")
    if not hp.executor.backend.reads_narrow_cells:
        raise UnsupportedError(f"`Cuda` has no code for a weight that is stored as {storage}.")
    return storage
