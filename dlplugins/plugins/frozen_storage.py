"""When a frozen weight is stored in few bits.

That rounds it for good. So it happens by itself only before training starts, and only to a first
value. A weight that is frozen for a step at a time, or that follows another as an average, stays whole.
"""

from typing import Any, NamedTuple, get_args

import numpy as np

from dlplugins.core.errors import ArgumentError, UnsupportedError
from dlplugins.graph.cell import Setting, current, is_tracing, refuse_if_traced
from dlplugins.graph.spec import FLOAT32, Spec
from dlplugins.graph.storage import Storage, fits_record, pack, storage_of, unpacked
from dlplugins.graph.waiting import holding


class _Choice(NamedTuple):
    storage: Storage
    step: int
    """The context's, when it was made."""
    has_value: bool = False
    """Whether the weight has since been assigned or loaded."""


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
        """Rounds it to that if it is frozen now, or is frozen before its context's next step.

        So is the first value that it is then assigned, and any that `load` gives it.
        """
        refuse_if_traced("choose a weight's storage")
        fits = storage is not None and fits_record(_checked(storage, self.spec, self.hp), self.spec)
        self._storage_choice = _Choice(storage, self._step) if storage and fits else None
        self._store_again(self._storage_now())

    def take_stored(self, value: Any) -> None:
        """Writes a value as it is, packed or whole."""
        self.source.write(value)
        if self._storage_choice and not self._storage_choice.has_value and not is_tracing():
            self._storage_choice = self._storage_choice._replace(has_value=True)

    def _storage_of_assigned(self) -> Storage | None:
        """A value that is changed by small steps, or that stands in for a while, is held whole."""
        if (chosen := self._storage_choice) is None or chosen.has_value or current.get():
            return None
        return self._storage_now()

    def _storage_now(self) -> Storage | None:
        return None if self._trainable.value else self._storage_if_frozen()

    def _storage_if_frozen(self) -> Storage | None:
        chosen = self._storage_choice
        return chosen.storage if chosen and chosen.step == self._step else None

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
