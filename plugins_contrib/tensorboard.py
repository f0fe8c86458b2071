"""Logs training for TensorBoard."""

import dataclasses
import itertools
import os
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import SupportsFloat

import numpy as np

from dlplugins import ArgumentError, Count, Incidental, Trainers, Training, Weight, hookimpl, nn
from plugins_contrib.event_log import EventLog, tensorboardx
from plugins_contrib.learning_rate import LearningRate


class _Session:
    """What a context has open. A copy of the context starts with nothing open."""

    def __init__(self) -> None:
        self.log: EventLog | None = None
        self.folder: Path | None = None
        self.steps_done = 0
        self.rate: float | None = None
        # A WeakValueDictionary's callbacks would drop a Ctrl-C that fell in them.
        self.owners: dict[str, weakref.ref[Weight]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return _Session, ()

    def unique_name(self, weight: Weight) -> str:
        """Weights of two models may have the same path."""
        numbered = (f"{weight.name}~{number}" for number in itertools.count(2))
        names = itertools.chain([weight.name], numbered)
        return next(name for name in names if self._claims(name, weight))

    def _claims(self, name: str, weight: Weight) -> bool:
        owner = weakref.ref(weight, partial(self.owners.pop, name))
        return self.owners.setdefault(name, owner)() is weight


class _DeltaObserver:
    """`after_deltas` splits a step in two, so this is registered only for steps that it logs."""

    def __init__(self, hp: "TensorBoard") -> None:
        self._hp = hp

    @hookimpl
    def after_deltas(self, step: int, deltas: Mapping[Weight, object]) -> None:
        self._hp.add_histograms("deltas", step, deltas)


class TensorBoard(Training):
    """Writes the loss and the learning rate every `tensorboard_every` steps, and each epoch's metrics.

    `tensorboard_weights` adds histograms of the weights after each epoch, and
    `tensorboard_deltas_every` of their gradients. Only a context that `is_leader` writes.
    """

    tensorboard_dir: Incidental[Path]
    tensorboard_every: Incidental[Count] = 10
    tensorboard_weights: Incidental[bool] = False
    tensorboard_deltas_every: Incidental[Count | None] = None

    def __init__(self) -> None:
        tensorboardx("record_writer")  # So that its absence shows before any training.
        self._tensorboard = _Session()

    def log_scalars(self, values: Mapping[str, SupportsFloat]) -> None:
        """Writes numbers under their names, at the latest step."""
        if self.is_leader:
            numbers = {str(name): _number(name, value) for name, value in values.items()}
            self._event_log().add_scalars(max(self.step - 1, 0), numbers)

    def log_weights(self, model: nn.Model) -> None:
        """Writes a histogram of each of the model's weights, at the latest step."""
        if self.is_leader:
            arrays = {weight: weight.data for weight in model.weights().values()}
            self.add_histograms("weights", max(self.step - 1, 0), arrays)

    def flush_log(self) -> None:
        """Puts all that was logged on the disk."""
        log = self._tensorboard.log
        if log is not None and log.process == os.getpid():
            log.flush()

    @hookimpl
    def before_train(self, step: int) -> None:
        every = self.tensorboard_deltas_every if self.is_leader else None
        self._observe_deltas(every is not None and step % every == 0)
        if not self.is_leader:
            return
        # Even if this step is not logged: what a lost run wrote is purged from here.
        if self._tensorboard.log is None or step < self._tensorboard.steps_done:
            self._event_log()
        if step % self.tensorboard_every == 0:
            self._tensorboard.rate = self._scheduled_rate()

    @hookimpl
    def after_train(self, step: int, value: object) -> None:
        self._tensorboard.steps_done = step + 1
        if self.is_leader and step % self.tensorboard_every == 0:
            found = {"step/loss": _total(value), "step/learning_rate": self._tensorboard.rate}
            known = {tag: number for tag, number in found.items() if number is not None}
            self._event_log().add_scalars(step, known)

    @hookimpl(trylast=True)  # Other plugins may add metrics.
    def after_epoch(self, trainer: Trainers.Trainer, metrics: dict[str, float]) -> None:
        # At the epoch's last step, and not at its number: a purge goes by one axis for all tags.
        self.log_scalars({f"epoch/{name}": value for name, value in metrics.items()})
        if self.tensorboard_weights:
            self.log_weights(trainer.model)
        self.flush_log()

    @hookimpl(trylast=True)
    def after_fit(self) -> None:
        self.flush_log()

    def _event_log(self) -> EventLog:
        session, folder, step = self._tensorboard, self.tensorboard_dir, self.step
        if step == 0 < session.steps_done:  # It starts again, as a new run.
            self.flush_log()
            session.log = None
        if session.log is None or session.folder != folder or session.log.process != os.getpid():
            session.log, session.folder = EventLog(folder, step), folder
        elif step < session.steps_done:  # A checkpoint was loaded.
            session.log.restart(step)
        session.steps_done = step
        return session.log

    def add_histograms(self, kind: str, step: int, arrays: Mapping[Weight, object]) -> None:
        name_of = self._tensorboard.unique_name
        tagged = {f"{kind}/{name_of(weight)}": array for weight, array in arrays.items()}
        self._event_log().add_histograms(step, tagged)

    def _observe_deltas(self, wanted: bool) -> None:
        name = "TensorBoard's deltas"
        if wanted and not self.hooks.has_plugin(name):
            self.hooks.register(_DeltaObserver(self), name)
        elif not wanted and self.hooks.has_plugin(name):
            self.hooks.unregister(name=name)

    def _scheduled_rate(self) -> float | None:
        """The coming step's rate, for a weight that is in no group."""
        if isinstance(self, LearningRate):
            # Schedules ask nothing of the weight but its dtype.
            return float(self.Optimizer(np.float64(0), np.zeros(())).scheduled_rate())
        return _total(getattr(self, "learning_rate", None))


def _number(name: str, value: SupportsFloat) -> float:
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"`{name}` must be one number to be logged. {error}") from None


def _total(value: object) -> float | None:
    """Training an array, or a tree of them, lowers its sum. None if `value` holds no number."""
    if isinstance(value, int | float | np.number | np.ndarray):
        return float(np.sum(value))
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        value = list(value.values())
    parts = map(_total, value) if isinstance(value, tuple | list) else ()
    totals = [total for total in parts if total is not None]
    return sum(totals) if totals else None
