"""The model as it was at the best epoch of a fit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dlplugins.nn.model import Model
from dlplugins.plugins.training import Training
from dlplugins.training.checkpoints import contents
from dlplugins.training.packed import shelved
from dlplugins.training.records import Record, Tensors
from dlplugins.training.restoring import BEST_PREFIX, restore
from dlplugins.training.slots import between_steps, contexts_of


@dataclass
class Best:
    measure: str | None = None
    badness: float = math.inf
    tensors: Tensors = field(default_factory=dict)
    record: Record | None = None
    is_inherited: bool = False
    """Whether its measure is that of the run that was resumed, which this one may have changed."""

    def offer(self, model: Model, contexts: list[Training], badness: float, measure: str) -> None:
        if self.measure is None or (self.is_inherited and measure != self.measure):
            self.measure, self.badness, self.tensors, self.record = measure, math.inf, {}, None
        self.is_inherited = False
        if measure == self.measure and badness < self.badness:
            self.tensors, self.record = between_steps(
                model, contexts, lambda: _copy(model, contexts)
            )
            self.badness = badness

    def put_back(self, model: Model, hp: Training) -> None:
        if self.record is not None:
            contexts = contexts_of(model, hp) if self.record["generators"] else []
            restore(self.tensors, self.record, model, contexts, False, False)

    def for_file(self) -> tuple[Tensors, Mapping[str, object] | None]:
        entry = {"measure": self.measure, "badness": self.badness, "record": self.record}
        named = {BEST_PREFIX + name: tensor for name, tensor in self.tensors.items()}
        return named, None if self.record is None else entry

    @staticmethod
    def from_file(tensors: Tensors, entry: dict[str, Any] | None) -> "Best":
        own = {n[len(BEST_PREFIX) :]: x for n, x in tensors.items() if n.startswith(BEST_PREFIX)}
        return Best() if entry is None else Best(**entry, tensors=shelved(own), is_inherited=True)


def _copy(model: Model, contexts: list[Training]) -> tuple[Tensors, Record]:
    tensors, record = contents(model, contexts)
    return shelved(tensors), record
