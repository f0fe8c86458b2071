"""Data-parallel training: each process of an MPI job takes a share of every batch."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from dlplugins.core.errors import DataError, RankError
from dlplugins.core.hooks import hookimpl
from dlplugins.core.trees import flatten_tree, map_tree, unflatten_tree
from dlplugins.graph.arrays import Array, is_array, snapshot
from dlplugins.graph.cell import assigned, current
from dlplugins.graph.spec import Value
from dlplugins.nn.classification import labels_counted
from dlplugins.ops.bodies import is_data
from dlplugins.plugins.formulas import Run, active
from dlplugins.plugins.looking import values_within
from dlplugins.plugins.step import Step
from dlplugins.plugins.updating import is_weight
from dlplugins.training.checkpoints import contexts_of, gather, restore
from dlplugins.training.dataset import digest, require_batch, rows_of
from dlplugins.training.ranks import ranks
from dlplugins.training.trainer import Trainers, weighted_means

T = TypeVar("T")

_FEWEST_ROWS = 2  # For a rank, since batch normalisation needs as many.
_STREAM_SPACING = 1 << 40


class DataParallel(Trainers):
    """Under `mpiexec`, trains as one process would on the whole of each batch.

    Every rank runs the same program on the same data. Gradients are averaged before any other
    plugin sees them, so the loss must be a mean over rows.
    """

    _rows = 1
    """How many rows of the current batch this rank has."""

    def __init__(self) -> None:
        ranks()

    @property
    def rank(self) -> int:
        return ranks().rank

    @property
    def ranks(self) -> int:
        """How many processes there are."""
        return ranks().count

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def on_leader(self, action: Callable[[], T]) -> T:
        return ranks().from_leader("waiting for rank 0", action)

    def shard(self, *batch: Any) -> tuple[Any, ...]:
        """This rank's rows of a batch. The next steps weigh its gradients by their number."""
        leaves, structure = flatten_tree(batch, is_data)
        leaves = [_as_array(leaf) if _is_numbers(leaf) else leaf for leaf in leaves]
        lengths = {len(leaf) for leaf in leaves if np.ndim(leaf)}
        if len(lengths) != 1:
            raise DataError(
                "To be shared out, the arrays of a batch must have one number of rows, not "
                f"{sorted(lengths)}."
            )
        (rows,) = lengths
        start, end = (rows * rank // self.ranks for rank in (self.rank, self.rank + 1))
        if rows < _FEWEST_ROWS * self.ranks:
            start, end = 0, rows
        self._rows = end - start
        own = [leaf[start:end] if np.ndim(leaf) else leaf for leaf in leaves]
        return tuple(unflatten_tree(structure, own))

    def deltas(self, loss: Any, weights: Sequence[Any]) -> tuple[Any, dict[Any, Value]]:
        if self.ranks == 1:
            return super().deltas(loss, weights)
        self._start_alike(weights)
        own: dict[Any, Value] = {}

        def report() -> tuple[Any, float, list[Any]]:
            value, found = self._own_deltas(loss, weights)
            own.update(found)
            return value, self._mass(loss), [(weight.name, weight.shape) for weight in own]

        values, masses, layouts = zip(*ranks().gather("taking a step", report), strict=True)
        _require_same_weights(layouts)
        shares = [mass / (sum(masses) or 1) for mass in masses]
        return _mean(values, shares), _summed(own, shares[self.rank])

    def _own_deltas(self, loss: Any, weights: Sequence[Any]) -> tuple[Any, dict[Any, Value]]:
        """Each rank draws masks of its own, from a stream that is the same on all of them."""
        cell = self.random.stream.cell(stepping=True)
        cell.write(cell.read() + self.rank * _STREAM_SPACING)
        try:
            return super().deltas(loss, weights)
        finally:
            cell.write(cell.read() - self.rank * _STREAM_SPACING)

    def _mass(self, loss: Any) -> float:
        """What this rank's loss is a mean over: its rows, or else the labels that count."""
        run = active.get() or Run(training=True)
        counted = labels_counted(loss, lambda layers: values_within(layers, run))
        return float(self._rows if counted is None else counted)

    def _start_alike(self, weights: Sequence[Any]) -> None:
        """Gives weights that have not been in a step rank 0's values, frozen ones too."""
        step = (active.get() or Run(training=True)).step
        inputs = step.formula.inputs if isinstance(step, Step) else []
        used: list[Any] = [leaf for leaf in inputs if is_weight(leaf)]
        new = [w for w in dict.fromkeys([*weights, *used]) if "_is_shared" not in vars(w)]
        if not new:
            return
        layout = [(weight.name, weight.shape) for weight in new]
        _require_same_weights(ranks().gather("sharing new weights", lambda: layout))
        starts = self.on_leader(lambda: [weight.data for weight in new])
        with assigned(current, None):  # It stands even if this step fails.
            for weight, start in zip(new, starts, strict=True):
                weight.source.write(start)
                vars(weight)["_is_shared"] = True
            cell = self.random.stream.cell(stepping=None)
            cell.write(self.on_leader(cell.read))
        if isinstance(step, Step):
            step.tape = None  # It ran on the old values.

    def _align(self, model: Any, with_weights: bool) -> None:
        """Gives every rank what a checkpoint of rank 0 would hold."""
        contexts, weights = contexts_of(model, self), model.weights()

        def saved() -> tuple[dict[str, Array], dict[str, Any]]:
            tensors, record = gather(model, contexts)
            left_out = () if with_weights else weights
            return {n: x for n, x in tensors.items() if n.partition("@")[0] not in left_out}, record

        leaders = self.on_leader(saved)
        ranks().gather(
            "taking rank 0's model",
            lambda: self.is_leader or bool(restore(*leaders, model, contexts, False, with_weights)),
        )
        for weight in weights.values():
            vars(weight)["_is_shared"] = True

    @hookimpl(tryfirst=True)
    def before_fit(self, trainer: Any) -> None:
        self.shuffle_seed = self.on_leader(lambda: self.shuffle_seed)
        self._align(trainer.model, with_weights=True)

    @hookimpl(trylast=True)
    def after_epoch(self, trainer: Any) -> None:
        if any(ranks().gather("ending an epoch", lambda: trainer._stopped)):
            trainer.stop()

    class Trainer(Trainers.Trainer):
        hp: "DataParallel"
        _is_validating = False

        def _stepper(self) -> Callable[..., dict[str, Any] | None]:
            return self._step_on_share

        def _step_on_share(self, *batch: Any) -> dict[str, Any] | None:
            own: list[Any] = []

            def shard() -> int:
                own.extend(self.hp.shard(*batch))
                return _target_digest(batch)

            _require_same_data(ranks().gather("starting a batch", shard))
            metrics = self.step(*own)
            reports = ranks().gather("ending a batch", lambda: (self.hp._rows, metrics))
            return weighted_means(reports)

        def _conclude_epoch(self, validation: Iterable[Any] | None) -> dict[str, float]:
            # Each rank has moved its own running statistics.
            self.hp._align(self.model, with_weights=False)
            self._is_validating = True
            try:
                return super()._conclude_epoch(validation)
            finally:
                self._is_validating = False

        def evaluate(self, data: Any) -> dict[str, float]:
            """In `fit`, ranks take whole batches in turn, so metrics come out as in one process."""
            alone = super().evaluate
            if not self._is_validating:
                return alone(data)

            def measured() -> tuple[int, list[tuple[int, dict[str, float]]]]:
                seen, reports = 0, []
                for number, batch in enumerate(self._in_order(data)):
                    require_batch(batch, number, "`validation`")
                    seen = _target_digest(batch, seen)
                    if number % self.hp.ranks == self.hp.rank:
                        reports.append((rows_of(batch), alone([batch])))
                return seen, reports

            digests, by_rank = zip(*ranks().gather("validating", measured), strict=True)
            _require_same_data(digests)
            return weighted_means(report for reports in by_rank for report in reports)


def _target_digest(batch: Sequence[Any], running: int = 0) -> int:
    """Inputs are left out, since each rank may augment its own."""
    targets = flatten_tree(batch[-1], is_data)[0]
    return digest((_as_array(each) for each in targets if _is_numbers(each)), running)


def _require_same_data(digests: Sequence[int]) -> None:
    if len(set(digests)) > 1:
        raise DataError(
            "The ranks were given different batches. Give each the whole of the data, in the same "
            "order: seed any splitting or shuffling of your own."
        )


def _is_numbers(leaf: object) -> bool:
    return is_array(leaf) or is_data(leaf)


def _as_array(leaf: Any) -> Array:
    return leaf if type(leaf) is np.ndarray else np.asarray(snapshot(leaf))


def _require_same_weights(layouts: Sequence[list[Any]]) -> None:
    for rank, layout in enumerate(layouts):
        if layout != layouts[0]:
            odd = sorted(set(layout) ^ set(layouts[0])) or layout
            raise RankError(
                f"Ranks 0 and {rank} train different weights, such as `{odd[0][0]}` of shape "
                f"{odd[0][1]}. Every rank must build the same network at each step."
            )


def _mean(trees: Sequence[Any], shares: Sequence[float]) -> Any:
    """A value with axes has the rank's own rows, and stays as it is."""
    columns = zip(*(flatten_tree(tree)[0] for tree in trees), strict=True)
    means = (
        column[ranks().rank] if np.ndim(column[0]) else sum(map(operator.mul, column, shares))
        for column in columns
    )
    return map_tree(lambda _: next(means), trees[0])


def _summed(deltas: dict[Any, Value], share: float) -> dict[Any, Value]:
    """All of the deltas travel in one buffer."""
    ends = np.cumsum([weight.size for weight in deltas], dtype=int)
    dtype = np.result_type(np.float32, *{weight.dtype for weight in deltas})
    buffer = np.empty(ends[-1] if deltas else 0, dtype)
    views = {
        w: buffer[end - w.size : end].reshape(w.shape) for w, end in zip(deltas, ends, strict=True)
    }
    for weight, view in views.items():
        np.multiply(deltas[weight], share, out=view)
    ranks().add_up(buffer)
    return views
