"""The trainer: epochs, metrics, validation, progress and checkpoints around the plain loop."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from dlplugins.core.errors import ArgumentError, DataError, UnsupportedError
from dlplugins.core.origins import warn
from dlplugins.core.trees import flatten_tree
from dlplugins.graph.cell import is_tracing, within
from dlplugins.graph.columns import Columns, columns_of, matched_batch, remember_columns
from dlplugins.graph.node import Node
from dlplugins.graph.state import State
from dlplugins.nn.convolution import positive
from dlplugins.nn.model import Model
from dlplugins.nn.models import Models
from dlplugins.nn.strays import Seen, audit_prediction, audit_step
from dlplugins.ops.bodies import is_data
from dlplugins.plugins.differentiable import Layer
from dlplugins.plugins.training import Training, auditor
from dlplugins.plugins.weights import Weights
from dlplugins.runtime.policy import EAGER_COMPILATIONS
from dlplugins.runtime.step import Step
from dlplugins.training import statistics, transforming
from dlplugins.training.batches import Batch, Metrics, Report
from dlplugins.training.best import Best
from dlplugins.training.dataset import (
    Dataset,
    extras_of,
    is_plain_dataset,
    require_batches,
    sample_of,
    with_columns,
)
from dlplugins.training.history import History
from dlplugins.training.metrics import Sum, by_name, counted, put_by, reports_on, summarised
from dlplugins.training.padding import PadValue, Ragged
from dlplugins.training.predicting import predictions
from dlplugins.training.progress import Progress
from dlplugins.training.replacing import PathLike, require_writable
from dlplugins.training.resuming import FitCheckpoint, Resumed
from dlplugins.training.slots import contexts_of, require_listed
from dlplugins.training.terms import Terms
from dlplugins.training.whole_set import Metric


def _only_arrays(batch: Batch) -> bool:
    for part in batch:  # noqa: SIM110 - every step asks, and a generator is slower.
        if type(part) is not np.ndarray:
            return False
    return True


def _matched(batches: Iterable[Batch], known: Columns) -> Iterator[Batch]:
    for batch in batches:
        is_batch = isinstance(batch, tuple | list) and batch
        yield matched_batch(batch, known) if is_batch and not _only_arrays(batch) else batch


def _checked(data: Iterable[Batch], known: Columns) -> Iterable[Batch]:
    """Refuses at once the columns that can be seen without disturbing a loader."""
    if isinstance(data, list | tuple):
        deque(_matched(data, known), maxlen=0)
    return with_columns(data, known)


def _hurry(
    contexts: list[Training], jobs: int, anew: bool = False, is_ragged: bool = False
) -> None:
    for hp in contexts:
        if anew:
            hp.executor.restart()
        hp.executor.policy.hurry, hp.executor.policy.expects_new_sizes = jobs, is_ragged


def _is_ragged(data: Iterable[Batch]) -> bool:
    """Whether its first batches differ in shape, if that can be seen without disturbing a loader."""
    if isinstance(data, Dataset):
        arrays = getattr(data, "arrays", ())
        return any(isinstance(x, Ragged) and x.varies for x in arrays) and len(data) > 1
    firsts = data[:3] if isinstance(data, list | tuple) and len(data) > 3 else []
    return (
        len(
            {
                tuple(getattr(x, "shape", ()) for x in flatten_tree(each, is_data)[0])
                for each in firsts
            }
        )
        > 1
    )


class Trainers(Models):
    shuffle_seed = State(lambda hp: int(np.random.SeedSequence(hp.seed).generate_state(1)[0]))
    shuffles = State(0)
    """How many epochs have been shuffled, so that each gets an order of its own."""

    Statistic: TypeAlias = statistics.Statistic

    class Weight(Weights.Weight):
        hp: "Trainers"

        def _join_context(self) -> None:
            super()._join_context()
            self.hp.weights_cache.add([self])

    @cached_property
    def weights_cache(self) -> Seen:
        return Seen()

    def grouped_weights(self) -> list[Weights.Weight]:
        """All of this context's weights that `group` has given values of their own."""
        alive = (x for x in self.weights_cache.alive() if x.hp is self)
        return [weight for weight in alive if weight.group_settings]

    def predict(self, differentiable: object, *, training: bool = False) -> Any:
        """The value of anything that has an instance, in inference mode unless `training`."""
        if auditor.get() is not None:  # Some model has left a call to be checked.
            audit_prediction(differentiable)
        return super().predict(differentiable, training=training)

    class Trainer:
        """Trains `model` on `loss(model(*inputs), target)`.

        Each metric is given the model's output and the target for the whole set, as arrays.
        """

        hp: "Trainers"
        _best: Best | None = None
        """During a `fit`."""
        _summed: tuple[Metric | None, bool | None] = None, None
        """A loss, and whether it was found to be a sum over rows."""
        _preprocesses = False
        """Whether the transform of the last `fit` changes the inputs outside training too."""

        def __init__(
            self, model: Model, loss: Metric, metrics: Sequence[Metric] | Mapping[str, Metric] = ()
        ) -> None:
            if not isinstance(model, Model):
                raise ArgumentError(f"A trainer takes an `nn.Model`, not {type(model).__name__}.")
            self.model, self.loss, self.metrics = model, loss, by_name(metrics)
            self.history = History()
            self.is_stopped = False
            if not any(weight.hp is self.hp for weight in model.weights().values()):
                self._require_own()

        def step(self, *batch: object) -> dict[str, Any] | None:
            """Trains on one batch, `(*inputs, target)`, and gives its metrics."""
            if _only_arrays(batch) or is_tracing():
                return self._step(batch)
            known = columns_of(self.model)
            metrics = self._step(matched_batch(batch, known))
            remember_columns(self.model, known)
            return metrics

        def _step(self, batch: Batch) -> Metrics | None:
            output, target = self.model(*batch[:-1]), batch[-1]
            loss = self._scalar(self.loss(output, target))
            # A frozen part may have given the loss its own context, whose plugins would then lead.
            train = loss.train if loss.hp is self.hp else partial(self.hp.train, loss)
            if not self.metrics:
                value = train()
                return None if value is None else self._measured(loss, value, None, target)
            result = train(aux=output)
            return None if result is None else self._measured(loss, result[0], result[1], target)

        def evaluate(self, data: Any) -> dict[str, float]:
            """The loss and the metrics over all of `data`, in inference mode."""
            require_batches("data", data, 1)
            self.metrics, known = by_name(self.metrics), columns_of(self.model)
            data = with_columns(data, known)
            if isinstance(data, Dataset):
                data = data.for_evaluation()
            if self._best is None:  # `fit` has checked its own.
                self._check_preprocessed(data)
            batches = data.batches(0, 0) if is_plain_dataset(data) else data
            reports = partial(self._evaluated, _matched(batches, known))
            return within(put_by, [], lambda: summarised(reports(), self.metrics))

        def _evaluated(self, batches: Iterable[Batch]) -> Iterable[Report]:
            def measure(*batch: object) -> Metrics:
                output, target = self.model(*batch[:-1]), batch[-1]
                loss = self._scalar(self.loss(output, target))
                if not self.metrics:
                    return self._measured(loss, self.hp.predict(loss), None, target)
                value, arrays = self.hp.predict((loss, output))
                return self._measured(loss, value, arrays, target)

            return reports_on(batches, measure)

        def predict(
            self,
            *inputs: object,
            batch_size: int | None = None,
            pad_value: PadValue = None,
            has_target: bool | None = None,
        ) -> Any:
            """The model's output for every row, in order, computed a batch at a time.

            It takes arrays, which go 256 rows at a time, or a `Dataset`. Unless `has_target` says
            so, `forward`'s signature tells whether that ends in a target. An output with a place
            for each token of ragged rows is a list of arrays, without the padding.
            """
            data = inputs[0] if len(inputs) == 1 else None
            if not isinstance(data, Dataset):
                has_target = bool(has_target)
                tables = matched_batch(inputs, columns_of(self.model), has_target)
                data = Dataset(*tables, batch_size=256, pad_value=pad_value)
            elif pad_value is not None:
                raise ArgumentError("A `Dataset` pads its own rows. Give `pad_value` to that.")
            size = data.batch_size if batch_size is None else positive("batch_size", batch_size)
            self._check_preprocessed(data)
            return predictions(self.model, self.hp.predict, data, size, has_target)

        def _check_preprocessed(self, data: object) -> None:
            if (
                self._preprocesses
                and isinstance(data, Dataset)
                and extras_of(data).transform is None
            ):
                raise DataError(
                    "The training data's `transform` changes the inputs even when `rng` is None, but "
                    "this data has none. Put it in a `Dataset` with that `transform` or, if it is "
                    "already prepared, with `transform=lambda rng, *batch: batch`."
                )

        def _try_transforms(self, data: object, validation: object, is_saved: bool) -> None:
            """Finds before the first epoch what would go wrong after it."""
            transform, self._preprocesses = extras_of(data).transform, False
            if transform is not None and isinstance(data, Dataset):
                self._preprocesses = transforming.preprocesses(transform, sample_of(data))
                if is_saved and not transforming.repeats(transform, sample_of(data), True):
                    warn(
                        "`transform` is random beyond `rng`, so a resumed run will not equal an "
                        "uninterrupted one. Draw only from `rng`."
                    )
            if isinstance(validation, Dataset):
                self._check_preprocessed(validation.for_evaluation())

        def stop(self) -> None:
            """Ends `fit` with the current epoch."""
            self.is_stopped = True

        def keep_best(self, badness: float, measure: str = "", *, rewinds: bool = False) -> None:
            """Offers the model as it is now, from a hook. `fit` ends on the least bad one offered.

            `measure` names what `badness` is. Offers by any but a fit's first measure are ignored.
            If `rewinds`, the context goes back too: its step count, `State` and random state.
            """
            if self._best is None:
                raise UnsupportedError("`keep_best` is for hooks, while `fit` is running.")
            contexts = contexts_of(self.model, self.hp) if rewinds else []
            self._best.offer(self.model, contexts, float(badness), measure)

        def fit(
            self,
            data: Iterable[Batch],
            epochs: int = 1,
            validation: Iterable[Batch] | None = None,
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
            self.metrics = by_name(self.metrics)
            file = None if checkpoint is None else FitCheckpoint(checkpoint, self, data, validation)
            try:
                self._start(file, resume, epochs)
                self._run(data, validation, epochs, file, progress)
                (self._best or Best()).put_back(self.model, self.hp)
            finally:
                self._best, self._summed = None, (None, None)
            self.hp.hooks.hook.after_fit(trainer=self, history=self.history)
            return self.history

        def _start(self, file: FitCheckpoint | None, resume: bool | None, epochs: int) -> None:
            start = Resumed()
            if file and resume is not False and self.hp.on_leader(file.path.exists):
                start = file.resume(insist=bool(resume))
                news = f"Resuming from {file.path} after epoch {start.history.epochs}."
                if start.stopped:
                    news += " That run was stopped there. To train on, pass `resume=True`."
                if self.hp.is_leader:
                    print(news, file=sys.stderr)
            self.history, self.is_stopped, self._best = start.history, start.stopped, start.best
            self._summed = (None if start.is_summed is None else self.loss), start.is_summed
            if file and self._goes_on(epochs):
                self.hp.on_leader(lambda: require_writable(file.path))
            self.hp.hooks.hook.before_fit(trainer=self)
            if not start.is_comparable:
                self._best = Best()

        @contextmanager
        def _fitting(
            self, contexts: list[Training], known: Columns, is_ragged: bool
        ) -> Iterator[None]:
            """Compiles early, and learns the columns, unless it fails before any step."""
            before, step = columns_of(self.model), self.hp.step
            try:
                remember_columns(self.model, known)
                _hurry(contexts, EAGER_COMPILATIONS, is_ragged=is_ragged)
                yield
            except BaseException:
                if self.hp.step == step:
                    remember_columns(self.model, before)
                raise
            finally:
                _hurry(contexts, 0)

        def _run(
            self,
            data: Iterable[Batch],
            validation: Iterable[Batch] | None,
            epochs: int,
            file: FitCheckpoint | None,
            progress: bool,
        ) -> None:
            known, is_ragged = columns_of(self.model), _is_ragged(data)
            data = _checked(data, known)
            validation = None if validation is None else _checked(validation, dict(known))
            self._try_transforms(data, validation, is_saved=file is not None)
            contexts = contexts_of(self.model, self.hp)
            audit = partial(self._audit, contexts, set(), is_new=not self.history.epochs)
            done, is_shown = self.history.epochs, progress and self.hp.is_leader
            with (
                self._fitting(contexts, known, is_ragged),
                Progress(data, done, epochs, is_shown) as bar,
            ):
                while self._goes_on(epochs):
                    if file:  # Native steps round differently, so it must choose as if resumed.
                        _hurry(contexts, EAGER_COMPILATIONS, anew=True, is_ragged=is_ragged)
                    batches = bar.counting(self._epoch_of(data, known))
                    metrics = within(auditor, audit, within, put_by, [], self._train_epoch, batches)
                    for hp in contexts:
                        hp.finish_window()
                    remember_columns(self.model, columns_of(self.model) | known)
                    validated = self._conclude_epoch(validation)
                    metrics |= {f"val_{name}": value for name, value in validated.items()}
                    epoch = self.history.epochs
                    self.hp.hooks.hook.after_epoch(trainer=self, epoch=epoch, metrics=metrics)
                    self.history.add(metrics or {"loss": float("nan")})
                    bar.show(metrics)
                    if file:
                        self._save(file, self._best or Best())

        def _save(self, file: FitCheckpoint, best: Best) -> None:
            if self.is_stopped:  # The run is over, and its result is what `load` should give.
                best.put_back(self.model, self.hp)
            is_summed = self._summed[1]
            self.hp.on_leader(lambda: file.save(self.history, self.is_stopped, best, is_summed))

        def _train_epoch(self, batches: Iterable[Batch]) -> dict[str, float]:
            return summarised(reports_on(batches, self.step), self.metrics)

        def _conclude_epoch(self, validation: Iterable[Batch] | None) -> dict[str, float]:
            return {} if validation is None else self.evaluate(validation)

        def _goes_on(self, epochs: int) -> bool:
            return self.history.epochs < epochs and not self.is_stopped

        def _epoch_of(self, data: Iterable[Batch], known: Columns) -> Iterable[Batch]:
            if not is_plain_dataset(data):
                return _matched(data, known)
            self.hp.shuffles += 1
            return data.batches(self.hp.shuffles - 1, self.hp.shuffle_seed)

        def _scalar(self, loss: object) -> Layer:
            if not isinstance(loss, Layer) or loss.shape:
                raise ArgumentError(f"The loss must give a scalar layer, not {loss!r}.")
            if self._summed[0] is not self.loss and put_by.get() is not None and not is_tracing():
                self._summed = self.loss, Terms([loss]).is_sum
            return loss

        def _measured(self, loss: Node, value: float, output: object, target: object) -> Metrics:
            is_sum = self._summed[1] is not False and put_by.get() is not None and not is_tracing()
            found = {"loss": Sum(value) if is_sum else counted(value, loss, target)}
            for name, metric in self.metrics.items():
                found[name] = metric(output, target)
            return found

        def _require_own(self) -> None:
            for weight in self.model.weights().values():
                if weight.trainable and weight.hp is not self.hp:
                    raise ArgumentError(
                        f"`{weight.name}` belongs to another context, so this one's schedules, "
                        "averages and hooks would miss it. Make the trainer with that weight's "
                        "`hp`, or freeze it. A model that was pickled has a context of its own."
                    )

        def _audit(self, hps: list[Training], known: set[Node], step: Step, is_new: bool) -> None:
            """Refuses to train a weight that a checkpoint would then lose, or that plugins miss."""
            audit_step(step)
            if not step.weights and any(w.storage == "int8" for w in self.model.weights().values()):
                raise ArgumentError(
                    "Every weight is frozen, as `Quantized` leaves a `Dense`, so nothing would "
                    "train. List `LoRA` too, or train without `Quantized` and load the result."
                )
            if not known.issuperset(step.weights) and step.hp in hps:
                for weight in set(step.weights).difference(self.model.weights().values()):
                    raise ArgumentError(
                        f"`fit` would train {weight.describe()}, which `model.weights()` misses, "
                        "so no checkpoint would hold it. Keep it in an attribute of the model."
                    )
                require_listed(self.model, ArgumentError)
                if is_new:  # A run that is under way goes on as it began.
                    self._require_own()
                known.update(step.weights)
