"""The trainer: epochs, metrics, validation, progress and checkpoints around the plain loop."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.core.trees import flatten_tree, unflatten_tree
from dlplugins.graph.cell import within
from dlplugins.graph.state import State
from dlplugins.machines.tiers import EAGER_COMPILATIONS
from dlplugins.nn.model import Model
from dlplugins.nn.models import Models
from dlplugins.plugins.step import Step
from dlplugins.plugins.training import auditor
from dlplugins.training.batches import rows_of
from dlplugins.training.checkpoints import PathLike, contexts_of
from dlplugins.training.dataset import (
    Dataset,
    is_plain_dataset,
    require_batch,
    require_batches,
)
from dlplugins.training.files import require_writable
from dlplugins.training.history import History
from dlplugins.training.metrics import Metric, by_name, counted, weighted_means
from dlplugins.training.progress import Progress
from dlplugins.training.resuming import FitCheckpoint


def reports_on(batches: Iterable[Any], measure: Callable[..., Any]) -> Iterator[tuple[int, Any]]:
    for number, batch in enumerate(batches):
        if type(batch) is not tuple or not batch:
            require_batch(batch, number)
        yield rows_of(batch), measure(*batch)


def _compile_as_a_new_process(contexts: list[Any]) -> None:
    """Interpreted and native steps round differently, so every epoch must choose as a resumed one."""
    for hp in contexts:
        hp._tiers_cache.restart()
        hp._tiers_cache.hurry = EAGER_COMPILATIONS


@contextmanager
def _compiling_early(contexts: list[Any]) -> Iterator[None]:
    try:
        for hp in contexts:
            hp._tiers_cache.hurry = EAGER_COMPILATIONS
        yield
    finally:
        for hp in contexts:
            hp._tiers_cache.hurry = 0


class Trainers(Models):
    shuffle_seed = State(lambda hp: int(np.random.SeedSequence(hp.seed).generate_state(1)[0]))
    shuffles = State(0)
    """How many epochs have been shuffled, so that each gets an order of its own."""

    class Trainer:
        """Trains `model` on `loss(model(*inputs), target)`.

        Each metric is given the model's output and the target, as arrays.
        """

        hp: "Trainers"

        def __init__(
            self, model: Model, loss: Metric, metrics: Sequence[Metric] | Mapping[str, Metric] = ()
        ) -> None:
            if not isinstance(model, Model):
                raise ArgumentError(f"A trainer takes an `nn.Model`, not {type(model).__name__}.")
            self.model, self.loss, self.metrics = model, loss, by_name(metrics)
            self.history = History()
            self._stopped = False

        def step(self, *batch: Any) -> dict[str, Any] | None:
            """Trains on one batch, `(*inputs, target)`, and gives its metrics."""
            output = self.model(*batch[:-1])
            loss = self._scalar(self.loss(output, batch[-1]))
            if not self.metrics:
                value = loss.train()
                return None if value is None else counted({"loss": value}, loss)
            result = loss.train(aux=output)
            return None if result is None else self._measured(loss, result[0], result[1], batch[-1])

        def evaluate(self, data: Any) -> dict[str, float]:
            """The loss and the metrics over all of `data`, in inference mode."""

            def measure(*batch: Any) -> dict[str, Any]:
                output = self.model(*batch[:-1])
                loss = self._scalar(self.loss(output, batch[-1]))
                value, arrays = self.hp.predict((loss, output if self.metrics else None))
                return self._measured(loss, value, arrays, batch[-1])

            require_batches("data", data, 1)
            return weighted_means(reports_on(self._in_order(data), measure))

        def predict(self, *inputs: Any, batch_size: int = 256) -> Any:
            """The model's output for every row, in order, computed a batch at a time."""
            outputs = []
            for batch in Dataset(*inputs, batch_size=batch_size):
                leaves, structure = flatten_tree(self.hp.predict(self.model(*batch)))
                for shape in map(np.shape, leaves):
                    if shape[:1] != batch[0].shape[:1]:
                        raise ShapeError(
                            f"`predict` joins outputs by row, but {len(batch[0])} rows gave one of "
                            f"shape {shape}. Write `hp.predict(model(x))`."
                        )
                outputs.append(leaves)
            return unflatten_tree(structure, map(np.concatenate, zip(*outputs, strict=True)))

        def stop(self) -> None:
            """Ends `fit` with the current epoch."""
            self._stopped = True

        def fit(
            self,
            data: Iterable[Any],
            epochs: int = 1,
            validation: Iterable[Any] | None = None,
            checkpoint: PathLike | None = None,
            resume: bool | None = None,
            progress: bool = True,
        ) -> History:
            """Trains until `epochs` in all, on a `Dataset` or any re-iterable of `(*inputs, target)`.

            `checkpoint` is written after each epoch, and resumed from if it exists. If it is of
            another run, `resume` must say whether to go on from it or to overwrite it.
            """
            if not isinstance(epochs, int | np.integer) or epochs < 0:
                raise ArgumentError(
                    f"`epochs` must be a whole number, not {epochs!r}. Data goes in a `Dataset`."
                )
            require_batches("data", data, epochs)
            if validation is not None:
                require_batches("validation", validation, epochs)
            hooks, contexts = self.hp.hooks.hook, contexts_of(self.model, self.hp)
            file = None if checkpoint is None else FitCheckpoint(checkpoint, self, data, validation)
            self.history, self._stopped = History(), False
            if file and resume is not False and self.hp.on_leader(file.path.exists):
                self._resume(file, insist=bool(resume))
            if file and self._goes_on(epochs):
                self.hp.on_leader(lambda: require_writable(file.path))
            hooks.before_fit(trainer=self)
            audit = partial(self._audit, contexts, set())
            with (
                _compiling_early(contexts),
                Progress(data, self.history.epochs, epochs, progress and self.hp.is_leader) as bar,
            ):
                while self._goes_on(epochs):
                    if file:
                        _compile_as_a_new_process(contexts)
                    batches = bar.counting(self._epoch_of(data))
                    metrics = within(auditor, audit, self._train_epoch, batches)
                    validated = self._conclude_epoch(validation)
                    metrics |= {f"val_{name}": value for name, value in validated.items()}
                    hooks.after_epoch(trainer=self, epoch=self.history.epochs, metrics=metrics)
                    self.history.add(metrics or {"loss": float("nan")})
                    bar.show(metrics)
                    if file:
                        self.hp.on_leader(lambda: file.save(self.history, self._stopped))
            hooks.after_fit(trainer=self, history=self.history)
            return self.history

        def _train_epoch(self, batches: Iterable[Any]) -> dict[str, float]:
            return weighted_means(reports_on(batches, self.step))

        def _conclude_epoch(self, validation: Iterable[Any] | None) -> dict[str, float]:
            return {} if validation is None else self.evaluate(validation)

        def _in_order(self, data: Any) -> Any:
            return data.batches(0, 0) if is_plain_dataset(data) else data

        def _goes_on(self, epochs: int) -> bool:
            return self.history.epochs < epochs and not self._stopped

        def _resume(self, file: FitCheckpoint, insist: bool) -> None:
            self.history, self._stopped = file.resume(insist)
            news = f"Resuming from {file.path} after epoch {self.history.epochs}."
            if self._stopped:
                news += " That run was stopped there. To train on, pass `resume=True`."
            if self.hp.is_leader:
                print(news, file=sys.stderr)

        def _epoch_of(self, data: Any) -> Any:
            if not is_plain_dataset(data):
                return data
            self.hp.shuffles += 1
            return data.batches(self.hp.shuffles - 1, self.hp.shuffle_seed)

        def _scalar(self, loss: Any) -> Any:
            if getattr(loss, "shape", None) != () or not hasattr(loss, "train"):
                raise ArgumentError(f"The loss must give a scalar layer, not {loss!r}.")
            return loss

        def _measured(self, loss: Any, value: Any, output: Any, target: Any) -> dict[str, Any]:
            found = {name: metric(output, target) for name, metric in self.metrics.items()}
            return counted({"loss": value} | found, loss)

        def _audit(self, contexts: list[Any], known: set[Any], step: Step) -> None:
            """Refuses to train a weight that a checkpoint would then lose."""
            if not known.issuperset(step.weights) and step.hp in contexts:
                known.update(self.model.weights().values())
                for weight in set(step.weights) - known:
                    raise ArgumentError(
                        f"`fit` would train {weight.describe()}, which `model.weights()` misses, "
                        "so no checkpoint would hold it. Keep it in an attribute of the model."
                    )
