"""One training step: gradients, and then the update. It runs on arrays, or is traced and compiled.

Where every plugin allows it, both stages are one native call. Otherwise each is a job of its own.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import compress
from typing import Any, NamedTuple

from toolz import concat, merge_with

from dlplugins.core.errors import ArgumentError, DTypeError, NonFiniteError, UnsupportedError
from dlplugins.core.origins import warn
from dlplugins.core.trees import flatten_tree, unflatten_tree
from dlplugins.graph.cell import assigned, current, is_tracing
from dlplugins.graph.guards.observing import unobserved
from dlplugins.graph.locking import Domains, clock, exclusively
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.op import as_input, sum_of
from dlplugins.graph.spec import Value
from dlplugins.ops.complex_parts import real_view
from dlplugins.ops.modes import Running
from dlplugins.runtime import diagnosis, policy, statistics, updates
from dlplugins.runtime.computation import Computation, Run, active
from dlplugins.runtime.evaluation import values_within
from dlplugins.runtime.finiteness import require_finite_writes
from dlplugins.runtime.gradients import Gradient
from dlplugins.runtime.job import Job, domains_of, interpret
from dlplugins.runtime.planning import UpdatePlan
from dlplugins.runtime.protocols import Deltas, Trainable, Updater
from dlplugins.runtime.shipped import updates_are_shipped

# Tells `aux=None`, a recurrent state that has not started yet, from no `aux` at all.
NO_AUX = object()

_GROWTH_TOLERATED = 4
_RECENT_STEPS = 256


class Prepared(NamedTuple):
    """What was found for a loss. It holds for any on the same cells, until `clock` moves from `time`."""

    clock: Callable[[], int]
    time: int
    is_trained: list[bool]
    """For each input, or else for each that is no argument."""
    contexts: list[Updater]
    domains: Domains
    job: Job | None


class Step:
    """A tree of layers, made ready to be trained. It can run many times, with new arguments."""

    def __init__(
        self, hp: Updater, loss: object, only: object = None, aux: object = NO_AUX
    ) -> None:
        self.hp, self.loss, self.has_aux = hp, loss, aux is not NO_AUX
        aux_leaves, self.aux_structure = flatten_tree(aux) if self.has_aux else ([], None)
        self.aux = [as_input(leaf) for leaf in aux_leaves]
        flat = ([loss], None) if isinstance(loss, Node) else flatten_tree(loss)
        self.roots: list[Node] = flat[0]
        self.structure = flat[1]
        self.results = self.roots + self.aux
        self.computation = Computation(self.results)
        self.only = list(only) if only is not None and isinstance(only, Iterator) else only
        self.aux_values: Sequence[Value] | None = None
        self.is_hot = self.is_planned = self._has_deltas = False
        self.plans: dict[Updater, UpdatePlan] = {}
        self.notes: dict[str, Any] = {}
        """What plans have found out about the loss."""
        if only is None and current.get() is None:
            self._recall_or_prepare()
        else:
            self._prepare()

    def _prepare(self) -> None:
        if not all(root.dtype.kind == "f" for root in self.roots):
            if any(root.dtype.kind == "c" for root in self.roots):
                raise DTypeError(
                    "A loss must be real, not complex. Train `.real` or `abs(...)` of it."
                )
            rule = "Only floating-point layers have derivatives to train by"
            raise UnsupportedError(f"{rule}, not {', '.join(str(x.dtype) for x in self.roots)}.")
        only = None if self.only is None else set(updates.weights_in(self.only))
        if only and only.isdisjoint(self.computation.inputs):
            raise ArgumentError("None of the weights given as `only` is part of this layer.")
        used = (leaf for leaf in self.computation.inputs if isinstance(leaf, Trainable))
        self.weights = [w for w in used if w.trainable and (only is None or w in only)]
        self.contexts = updates.contexts_of(self.hp, self.weights)
        self.domains = domains_of([hp.executor for hp in self.contexts], self.computation.live)
        self.is_planned = any(hp.executor.planner for hp in self.contexts)
        updates.warn_if_no_optimizer(self.weights)
        self.job: Job | None = None if self.is_planned else self._job()

    def _recall_or_prepare(self) -> None:
        """A plain loop builds the same step again and again, and then need not ask each weight."""
        computation, recent = self.computation, self.hp.executor.cache.recent_steps
        key = (computation.program, computation.live, len(self.roots))
        if (known := recent.get(key)) and known.clock() == known.time:
            _, _, is_trained, self.contexts, self.domains, self.job = known
            self.weights = list(compress(computation.inputs, is_trained))  # type: ignore[arg-type]
            return
        # With other sizes, or another graph on the same cells, only the job is another.
        cells = (tuple(filter(None, computation.live)), *[root.dtype for root in self.roots])
        held = list(compress(computation.inputs, computation.live))
        if (
            (known := recent.get(cells))
            and known.clock() == known.time
            and Running not in map(type, held)
        ):
            settings, time, is_trained, self.contexts, self.domains, job = known
            self.weights = list(compress(held, is_trained))  # type: ignore[arg-type]
            self.job = job and job.for_program(computation.program, computation.live)
        else:
            settings = clock(domains_of([self.hp.executor], computation.live), "settings")
            time = settings()
            self._prepare()
        if len(recent) >= _RECENT_STEPS:
            recent.clear()
        is_simple = not self.is_planned and Running not in map(type, held)
        is_kept = not (self.job and self.job.is_passing)
        if is_simple and is_kept and len(computation.program) <= policy.LARGEST_AT_ONCE:
            trained = list(map(set(self.weights).__contains__, computation.inputs))
            recent[key] = known = Prepared(
                settings, time, trained, self.contexts, self.domains, self.job
            )
            recent[cells] = known._replace(is_trained=list(compress(trained, computation.live)))

    def plan(self) -> None:
        """Finds the job for the coming run, where a context decides anew what to do with the deltas."""
        if self.is_planned:
            self.plans = updates.plans_of(self.contexts, self, self.weights)
            self.job = self._job()

    def check_promises(self, arguments: Sequence[Value]) -> None:
        """Traces a plugin's `@fusible` `deltas` at the first step, so that a mistake shows at once."""
        executor = self.hp.executor
        if "deltas" not in executor.checked:
            self.plan()
            is_small = self.job and self.job.usage.operations <= policy.LARGEST_AT_ONCE
            if self.job and is_small and _overrides_deltas(type(self.hp)):
                exclusively(self.domains, self.job.trace, self.body, arguments)
            executor.checked.update(["deltas"] if self.job else [])

    def also_compute(self, node: Node) -> None:
        """Adds a node to the forward pass, for its effects alone."""
        self.aux = [*self.aux, node]
        self.computation = Computation(self.roots + self.aux)
        self._prepare()

    def hint_hot(self) -> None:
        self.is_hot = True
        if self.job is not None:
            self.job.usage.is_hot = True

    def obstacles(self) -> list[str]:
        """The overrides that keep the step from being one native call."""
        unfused = self.hp.executor.unfused_overrides
        idle = {hp for hp, plan in self.plans.items() if not plan.updates}
        weights = [*self.weights, *(w for plan in self.plans.values() for w in plan.waiting)]
        owners = {type(leaf.owner) for leaf in self.computation.inputs if type(leaf) is Running}
        return [
            *unfused(type(self.leader()), "deltas"),
            *concat(unfused(owner, "update_statistic") for owner in owners),
            *concat(updates.unfused_updates(hp) for hp in self.contexts if hp not in idle),
            *concat(updates.unfused_backward(w) for w in weights if w.hp not in idle),
        ]

    def leader(self) -> Updater:
        """The context that finds the deltas."""
        return next((hp for hp in self.contexts if hp.executor.leads_steps), self.hp)

    def _job(self) -> Job | None:
        if self.obstacles():
            return None
        moving = statistics.moving_inputs(self.computation.inputs, self.weights, self.only)
        plans = (plan.key for plan in self.plans.values())
        purpose = (len(self.roots), *[weight.source for weight in self.weights], *moving, *plans)
        usage = policy.Usage(self.computation.program, [w.spec for w in self.weights], trains=True)
        # A plan or an override builds on the loss's own layers, whose sizes are fixed.
        may_vary = not (self.is_planned or _overrides_deltas(type(self.leader())))
        job = self.computation.job(self.hp, purpose, usage, may_vary=may_vary)
        job.usage.is_hot |= self.is_hot
        return job

    def run(self, arguments: Sequence[Value]) -> Any:
        """Takes the step, and gives what `train` returns."""
        try:
            for hp in self.contexts:
                if hp.hooks.implemented:
                    take = partial(exclusively, self.domains, self._take, arguments, True)
                    value_of = operator.itemgetter(0) if self.has_aux else lambda value: value
                    return updates.observed(self.contexts, take, value_of)
            return exclusively(self.domains, self._take, arguments, False)
        except Exception as error:
            if not isinstance(self.loss, Node) or self.loss.hp is None or is_weight(self.loss):
                raise
            return self.loss.handle_exception(error)  # type: ignore[attr-defined]

    def _take(self, arguments: Sequence[Value], is_observed: bool) -> Any:
        if self.is_planned:
            self.plan()
        watchers = self.contexts if is_observed else ()
        is_split = watchers and any("after_deltas" in hp.hooks.implemented for hp in watchers)
        run = interpret if self.job is None or is_split else self.job.run
        try:
            arrays = run(self.body, arguments)
        except NonFiniteError as error:
            for plan in self.plans.values() if self._has_deltas else ():
                plan.fail(error)
            raise
        if self.structure is None and not self.has_aux:
            return arrays[0] if arrays[0].ndim else arrays[0][()]
        return self.returned([array if array.ndim else array[()] for array in arrays])

    def returned(self, results: Sequence[Value]) -> object:
        leaves = iter(results)
        value = unflatten_tree(self.structure, leaves)
        return (value, unflatten_tree(self.aux_structure, leaves)) if self.has_aux else value

    def body(self, arguments: Sequence[Value]) -> list[Value]:
        run = Run(True, dict(zip(self.computation.arguments, arguments, strict=True)), step=self)
        self.aux_values, self._has_deltas = None, False
        with assigned(active, run):
            with run.drawing(at_once=True):
                values, by_loss = self._gradients()
            aux = values_within(self.aux, run) if self.aux_values is None else self.aux_values
            self.aux_values = None
            if is_tracing() and self._updates_are_shipped():
                unobserved(partial(self._update, run, values, by_loss))  # Three times as quick.
            else:
                self._update(run, values, by_loss)
        pairs = zip(values, self.computation.running_program.output_specs, strict=False)
        return [*(updates.fitted(x, spec, "The value") for x, spec in pairs), *aux]

    def _updates_are_shipped(self) -> bool:
        owners = [leaf.owner for leaf in self.computation.inputs if type(leaf) is Running]
        return not self.is_planned and updates_are_shipped(self.contexts, self.weights, owners)

    def _gradients(self) -> tuple[list[Value], Sequence[Deltas]]:
        """The value of each root, and the deltas of each part of the loss that a plan wants apart."""
        losses = next(filter(None, (plan.losses() for plan in self.plans.values())), [self.loss])
        found = [self.leader().deltas(loss, list(self.weights)) for loss in losses]
        columns = zip(*(flatten_tree(value)[0] for value, _ in found), strict=True)
        return [reduce(operator.add, column) for column in columns], [deltas for _, deltas in found]

    def _update(self, run: Run, values: list[Value], by_loss: Sequence[Deltas]) -> None:
        def diagnose(weight: Trainable | None) -> NonFiniteError | None:
            computation, losses = self.computation, len(self.roots)
            inputs = computation.input_values(computation.argument_values(run.bound), True, True)
            if weight is None:
                return diagnosis.non_finite_value(computation, inputs, losses)
            return diagnosis.non_finite_delta(computation, inputs, losses, weight)

        def update(deltas: Deltas) -> None:
            self._has_deltas = True
            updates.update_contexts(deltas, self.plans, by_loss)

        total = by_loss[0] if len(by_loss) == 1 else merge_with(sum_of, by_loss)
        updates.finish(self.contexts, values, total, update, diagnose)
        run.move_streams()
        statistics.move(run.observed, self.weights, self.only)
        require_finite_writes()

    def watch_growth(self) -> None:
        """Warns once if each step drags in more of the layers that earlier steps trained."""
        executor = self.hp.executor
        if "growth" in executor.checked or (self.job is not None and self.job.compiled()):
            return
        births = {node.birth for node in self.computation.nodes if node.operands}
        old, history = len(births & executor.trained), executor.growth
        executor.trained = births
        executor.growth = [*history, old] if history and old > history[-1] else [old]
        if len(executor.growth) > _GROWTH_TOLERATED:
            executor.checked.add("growth")
            warn(
                "The graph grows at every step, through layers that were already trained. To carry "
                "a value on, take it as an array: `value, state = loss.train(aux=state)`."
            )


def _overrides_deltas(context_type: type) -> bool:
    return sum("deltas" in vars(owner) for owner in context_type.__mro__) > 1


def find_deltas(
    hp: Updater, loss: object, weights: Sequence[Trainable]
) -> tuple[Any, dict[Trainable, Value]]:
    """The value of a tree of layers, and its derivative by each of `weights` that it depends on."""
    run = active.get() or Run(training=True)
    step = run.step if isinstance(run.step, Step) else None
    if step is not None and loss is step.loss:
        roots, structure, computation = step.roots, step.structure, step.computation
    else:
        roots, structure = flatten_tree(loss)
        computation = Computation([*roots, *(step.aux if step else [])])
    gradient = Gradient(hp, computation, len(roots), weights, bool(run.linear_maps))
    is_passing = bool(step and step.job and step.job.is_passing)
    with run.drawing(at_once=False):
        values, deltas = gradient.find(run, step is not None and step.is_hot, is_passing)
    if run.step is None:
        Run(True, step=gradient, streams=computation.streams).move_streams()
    else:
        deltas = {weight: real_view(delta) for weight, delta in deltas.items()}
    if step is not None and step.aux_values is None:
        step.aux_values = values[len(roots) :]
    return unflatten_tree(structure, values), deltas
