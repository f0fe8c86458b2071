"""Data-parallel training: each process of an MPI job takes a share of every batch."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import chain, compress
from typing import Any, TypeVar

from dlplugins.core.errors import UnsupportedError
from dlplugins.core.hooks import hookimpl
from dlplugins.core.trees import flatten_tree, unflatten_tree
from dlplugins.graph.cell import assigned, current, within
from dlplugins.graph.node import Node
from dlplugins.graph.op import Op
from dlplugins.graph.spec import Operand, Value
from dlplugins.nn.model import Model
from dlplugins.plugins.differentiable import Layer
from dlplugins.runtime.computation import Run, active
from dlplugins.runtime.evaluation import values_within
from dlplugins.runtime.executor import Executor
from dlplugins.runtime.instances import as_layers
from dlplugins.runtime.protocols import Deltas, Trainable
from dlplugins.runtime.step import Step
from dlplugins.training import agreement
from dlplugins.training.averaging import (
    mean_deltas,
    mean_value,
    note_mean_statistics,
    reweighted,
    shares_of,
)
from dlplugins.training.batches import Batch, Report, rows_between, rows_of
from dlplugins.training.checkpoints import gather
from dlplugins.training.dataset import require_batch
from dlplugins.training.evidence import Memories
from dlplugins.training.joint_norms import Exchanges, JointNorms, exchanges, has_batch_norm
from dlplugins.training.metrics import Sum, reports_on, summarised
from dlplugins.training.noting import note_numbers
from dlplugins.training.ranks import ranks
from dlplugins.training.restoring import restore
from dlplugins.training.sharing_out import require_rows_apart
from dlplugins.training.slots import contexts_of
from dlplugins.training.terms import Terms
from dlplugins.training.trainer import Trainers

T = TypeVar("T")

_FEWEST_ROWS = 2  # For a rank, since batch normalisation needs as many.
_PARTS = "the ranks' rows"
_STREAM_SPACING = 1 << 40


class DataParallel(Trainers):
    """Under `mpiexec`, trains as one process would on the whole of each batch.

    Every rank runs the same program on the same data. Gradients are combined before any other
    plugin sees them: a mean's are averaged, and a sum's are added.
    """

    shard_rows = 0
    """How many rows `shard` last gave this rank. Until it has, all ranks count equally."""
    has_whole_batch = False

    def __init__(self) -> None:
        ranks()

    def apply(self, op: Op, *operands: object, **params: object) -> Layer:
        layer = super().apply(op, *operands, **params)
        note_numbers(layer, operands)
        return layer

    def _new_executor(self) -> Executor:
        executor = super()._new_executor()
        executor.leads_steps = True
        return executor

    @cached_property
    def ranks_evidence_cache(self) -> Memories:
        return Memories()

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

    def shard(self, *batch: object) -> tuple[Any, ...]:
        """This rank's rows of a batch. The next steps weigh its gradients by their number."""
        own: list[object] = []

        def split() -> int:
            rows = rows_of(batch)
            start, end = (rows * rank // self.ranks for rank in (self.rank, self.rank + 1))
            is_shared = self.is_shared_out(rows)
            own.extend(rows_between(batch, start, end) if is_shared else batch)
            self.shard_rows = end - start if is_shared else rows
            self.has_whole_batch = not is_shared
            return agreement.target_digest(batch)

        agreement.require_same_data(ranks().gather("starting a batch", split))
        return tuple(own)

    def is_shared_out(self, rows: int) -> bool:
        return self.ranks > 1 and rows >= _FEWEST_ROWS * self.ranks

    def deltas(self, loss: object, weights: Sequence[Any]) -> tuple[object, dict[Trainable, Value]]:
        if self.ranks == 1:
            return super().deltas(loss, weights)
        run = active.get() or Run(training=True)
        step = run.step if isinstance(run.step, Step) else None
        inputs = [x for x in step.computation.inputs if isinstance(x, Trainable)] if step else []
        used = list(dict.fromkeys([*weights, *inputs]))  # Frozen ones too.
        self._start_alike(used)
        roots, structure = flatten_tree(loss := as_layers(self, loss))
        terms = Terms(roots, history=self.ranks_evidence_cache.of(weights).history)
        parallel = [hp for hp in (step.contexts if step else ()) if isinstance(hp, DataParallel)]
        sharer = max([self, *parallel], key=lambda hp: hp.shard_rows)  # Its `shard` gave the rows.
        is_shared = bool(sharer.shard_rows) and not sharer.has_whole_batch
        couplings = terms.couplings() if is_shared else None

        def value_of(node: Node) -> Value:
            return values_within([node], run)[0]

        def position() -> tuple[object, ...]:
            terms.require_exact(_PARTS, "")
            terms.check(value_of, _PARTS, "")
            sizes = [float(terms.size(reduction, value_of)) for reduction in terms.found]
            layout, checksum = agreement.layout_of(used), agreement.checksums_of(used)
            sides = couplings.digests(sharer.shard_rows, value_of) if couplings else []
            return sharer.shard_rows or 1, sizes, layout, self.step, checksum, terms.summary, sides

        reports = ranks().gather("starting a step", position)
        rows, sizes, layouts, steps, checksums, summaries, sides = zip(*reports, strict=True)
        agreement.require_same_layout(layouts)
        agreement.require_same_progress(used, steps, checksums)
        if not sharer.has_whole_batch:  # Or else each would have the same count, as a constant has.
            terms.require_agreed(summaries)
        if couplings:
            couplings.require_none(sides)
        by_rows = [count / sum(rows) for count in rows]
        shares: Sequence[float] = by_rows
        dues = shares_of(terms, sizes, shares, sharer.has_whole_batch)
        is_joint = is_shared and has_batch_norm(terms.program)
        if len(dues) == 1 and not is_joint:  # Joint statistics reach a rank with no labels too.
            (shares,) = dues.values()
        elif dues:
            own_dues = {reduction: each[self.rank] for reduction, each in dues.items()}
            loss = unflatten_tree(structure, reweighted(terms, own_dues, shares[self.rank]))
        own: dict[Trainable, Value] = {}
        observed = dict(run.observed)

        def report() -> tuple[object, list[bool], list[Value]]:
            find = partial(self._joint_deltas, step) if is_joint else self._own_deltas
            value, found = within(exchanges, Exchanges(shares), find, loss, weights)
            own.update(found)
            seen = [x for node, x in run.observed.items() if node not in observed]
            return value, [weight in own for weight in used], seen

        values, reached, seen = zip(*ranks().gather("taking a step", report), strict=True)
        note_mean_statistics(run, observed, seen, by_rows)
        agreement.require_same_layout([list(compress(layouts[0], each)) for each in reached])
        return mean_value(values, shares), mean_deltas(own, shares[self.rank])

    def linear_maps(self, member_axes: Any = None) -> Any:
        self._refuse_if_shared("linear_maps")
        return super().linear_maps(member_axes)

    def hessian_product(self, loss: object, vectors: Any) -> Any:
        self._refuse_if_shared("hessian_product")
        return super().hessian_product(loss, vectors)

    def _refuse_if_shared(self, method: str) -> None:
        if self.ranks > 1:
            raise UnsupportedError(
                f"Under DataParallel, `hp.{method}` would see only this process's rows, and the "
                "weights would drift apart. Use one process, or an optimizer that needs only deltas."
            )

    def size_over_ranks(self, size: Operand) -> Any:
        if self.ranks == 1 or self.has_whole_batch:
            return size
        return sum(ranks().gather("weighing a batch", lambda: float(size)))

    def _joint_deltas(
        self, step: Step | None, loss: object, weights: Sequence[Trainable]
    ) -> tuple[object, Deltas]:
        (roots, structure), aux = flatten_tree(loss), step.aux if step else []
        copies = JointNorms().of([*roots, *aux])
        try:
            if step:
                step.aux = copies[len(roots) :]
            return self._own_deltas(unflatten_tree(structure, copies[: len(roots)]), weights)
        finally:
            if step:
                step.aux = aux

    def _own_deltas(self, loss: object, weights: Sequence[Trainable]) -> tuple[object, Deltas]:
        """Each rank draws masks of its own, from a stream that is the same on all of them."""
        cell = self.random.stream.cell(stepping=True)
        cell.write(cell.read() + self.rank * _STREAM_SPACING)
        try:
            return super().deltas(loss, weights)
        finally:
            cell.write(cell.read() - self.rank * _STREAM_SPACING)

    def _start_alike(self, weights: Sequence[Any]) -> None:
        """Gives weights that have not been in a step rank 0's values."""
        new = [w for w in weights if "_is_shared" not in vars(w)]
        if not new:
            return
        layouts = ranks().gather("sharing new weights", lambda: agreement.layout_of(new))
        agreement.require_same_layout(layouts)
        starts = self.on_leader(lambda: [weight.source.copy_out() for weight in new])
        with assigned(current, None):  # It stands even if this step fails.
            for weight, start in zip(new, starts, strict=True):
                weight.source.write(start)
                vars(weight)["_is_shared"] = True
            cell = self.random.stream.cell(stepping=None)
            cell.write(self.on_leader(cell.read))

    def align_ranks(self, model: Model, with_weights: bool) -> None:
        """Gives every rank what a checkpoint of rank 0 would hold."""
        if self.ranks == 1:
            return
        contexts, weights = contexts_of(model, self), model.weights()
        leaders = self.on_leader(lambda: gather(model, contexts, () if with_weights else weights))
        take = partial(restore, *leaders, model, contexts, False, with_weights)
        ranks().gather("taking rank 0's model", lambda: self.is_leader or bool(take()))
        for weight in weights.values():
            vars(weight)["_is_shared"] = True

    @hookimpl(tryfirst=True)
    def before_fit(self, trainer: Trainers.Trainer) -> None:
        self.shuffle_seed = self.on_leader(lambda: self.shuffle_seed)
        self.align_ranks(trainer.model, with_weights=True)

    @hookimpl(trylast=True)
    def after_epoch(self, trainer: Trainers.Trainer) -> None:
        if any(ranks().gather("ending an epoch", lambda: trainer.is_stopped)):
            trainer.stop()

    class Trainer(Trainers.Trainer):
        hp: "DataParallel"
        _is_validating = False
        _tried: tuple[object, ...] = ()

        def _step_on_share(self, *batch: object) -> Any:
            own = self.hp.shard(*batch)
            if self._tried != (self.model, self.loss) and not self.hp.has_whole_batch:
                ranks().gather("trying its rows", partial(require_rows_apart, self, batch))
                self._tried = self.model, self.loss
            return self.step(*own)

        def _train_epoch(self, batches: Iterable[Batch]) -> dict[str, float]:
            hp = self.hp
            own: list[tuple[int, Report]] = []
            try:
                reports = reports_on(batches, self._step_on_share)
                for number, (rows, metrics) in enumerate(reports):
                    if metrics and not hp.is_leader and type(metrics.get("loss")) is Sum:
                        metrics = {**metrics, "loss": Sum()}  # Every rank has the whole batch's.
                    if hp.is_leader or hp.is_shared_out(rows):
                        own.append((number, (hp.shard_rows, metrics)))
            finally:
                hp.shard_rows, hp.has_whole_batch = 0, False
            by_rank = ranks().gather("ending its batches", lambda: own)
            return summarised(_in_order(by_rank), self.metrics)

        def _conclude_epoch(self, validation: Iterable[Batch] | None) -> dict[str, float]:
            # Each rank has its own copy of whatever else `forward` keeps.
            self.hp.align_ranks(self.model, with_weights=False)
            self._is_validating = True
            try:
                return super()._conclude_epoch(validation)
            finally:
                self._is_validating = False

        def _evaluated(self, batches: Iterable[Batch]) -> Iterable[Report]:
            """In `fit`, ranks take whole batches in turn, so metrics come out as in one process."""
            alone = super()._evaluated
            if not self._is_validating:
                return alone(batches)

            def measured() -> tuple[int, list[tuple[int, Report]]]:
                seen = 0
                reports: list[tuple[int, Report]] = []
                for number, batch in enumerate(batches):
                    require_batch(batch, number, "`validation`")
                    seen = agreement.target_digest(batch, seen)
                    if number % self.hp.ranks == self.hp.rank:
                        reports.extend((number, report) for report in alone([batch]))
                return seen, reports

            digests, by_rank = zip(*ranks().gather("validating", measured), strict=True)
            agreement.require_same_data(digests)
            return _in_order(by_rank)


def _in_order(by_rank: Iterable[list[tuple[int, Report]]]) -> list[Report]:
    """By the number of their batch, and then by rank, which is the order of their rows."""
    return [report for _, report in sorted(chain(*by_rank), key=lambda pair: pair[0])]
