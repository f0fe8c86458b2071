"""One training step, written once: it runs on arrays, and the same code is traced to compile it."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import compress
from typing import Any

import numpy as np

from dlplugins.core.errors import ArgumentError, NonFiniteError, UnsupportedError
from dlplugins.core.fusible import unfused_overrides
from dlplugins.core.origins import warn
from dlplugins.core.trees import Structure, flatten_tree, map_tree, unflatten_tree
from dlplugins.core.typeclass import Tape
from dlplugins.graph.arrays import copy_out
from dlplugins.graph.cell import LOCK, assigned, atomically, clock, current, is_tracing, within
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.op import as_input
from dlplugins.graph.spec import Value
from dlplugins.ops.modes import Running, moved
from dlplugins.plugins.differentiable import NO_AUX
from dlplugins.runtime import diagnosis
from dlplugins.runtime.computation import Computation, Run, active, advance
from dlplugins.runtime.evaluation import values_within
from dlplugins.runtime.executor import LARGEST_COMPILED, Job
from dlplugins.runtime.finiteness import require_finite_writes
from dlplugins.runtime.gradients import Gradient
from dlplugins.runtime.planning import UpdatePlan
from dlplugins.runtime.updates import (
    OPERATIONS_PER_UPDATE,
    Deltas,
    contexts_of,
    finish,
    fitted,
    is_within,
    observed,
    plans_of,
    python_overrides,
    update_contexts,
    warn_if_no_optimizer,
    weights_in,
)

_GROWTH_TOLERATED = 4
_RECENT_STEPS = 64


def layers_of(hp: Any, tree: object) -> tuple[list[Node], Structure] | None:
    """The leaves of a tree of layers. None if it holds anything that needs its own instance."""
    if isinstance(tree, Node):
        return [tree], None
    leaves, structure = flatten_tree(tree, hp.has_own_instance)
    return (leaves, structure) if all(isinstance(leaf, Node) for leaf in leaves) else None


class Step:
    """A loss, made ready to be trained. It can run many times, with new arguments."""

    def __init__(self, hp: Any, loss: Any, only: Any = None, aux: Any = NO_AUX) -> None:
        self.hp, self.loss = hp, loss
        self.has_aux = aux is not NO_AUX
        aux_leaves, self.aux_structure = flatten_tree(aux) if self.has_aux else ([], None)
        self.aux = [as_input(leaf) for leaf in aux_leaves]
        layers = layers_of(hp, loss)
        self.roots, self.structure = layers or ([], None)
        self.results = self.roots + self.aux
        self.computation = Computation(self.results)
        self.is_taped = layers is None or self.computation.has_foreign
        """Whether other instances take part, so that tapes must carry the deltas."""
        self._given_only = only = (
            list(only) if only is not None and isinstance(only, Iterator) else only
        )
        self._only = None if only is None else set(weights_in(only))
        self.aux_values: Sequence[Value] | None = None
        self.tape: Tape | None = None
        self.is_urgent = False
        self.outer: dict[Node, Value] = {}
        """Values for placeholders that only a plugin's instance may come to use."""
        self._begun: Run | None = None
        self._value: Any = None
        self.plans: dict[Any, UpdatePlan] = {}
        self.notes: dict[str, Any] = {}
        """What plans have found out about the loss."""
        self.is_planned = False
        """Whether a context decides anew at each run what to do with the deltas."""
        self._has_deltas = False
        self.contexts: list[Any]
        self.job: Job | None
        if only is None and not self.is_taped and current.get() is None:
            self._recall_or_prepare()
        else:
            self._prepare()

    def _prepare(self) -> None:
        if not all(root.dtype.kind == "f" for root in self.roots):
            kinds = ", ".join(str(root.dtype) for root in self.roots)
            raise UnsupportedError(
                f"Only floating-point layers have derivatives to train by, not {kinds}."
            )
        if self._only and not self.is_taped and self._only.isdisjoint(self.computation.inputs):
            raise ArgumentError("None of the weights given as `only` is part of this layer.")
        self._choose(filter(is_weight, self.computation.inputs))
        self.job = None if self.is_planned else self._job()

    def plan(self) -> None:
        """Finds the job for the coming run."""
        if self.is_planned:
            self.plans = plans_of(self.contexts, self, self.weights)
            self.job = self._job()

    def _recall_or_prepare(self) -> None:
        """A plain loop builds the same step again and again, and then need not ask each weight."""
        computation, recent = self.computation, self.hp.executor.recent
        key = (computation.program, computation.live, len(self.roots))
        settings, chosen, self.contexts, self.job = recent.get(key) or (None, (), [], None)
        if settings == clock.settings:
            self.weights = list(compress(computation.inputs, chosen))
            return
        settings = clock.settings
        self._prepare()
        if len(recent) >= _RECENT_STEPS:
            recent.clear()
        is_simple = not self.is_planned and Running not in map(type, computation.inputs)
        if is_simple and len(computation.program) <= LARGEST_COMPILED:
            chosen = list(map(set(self.weights).__contains__, computation.inputs))
            recent[key] = settings, chosen, self.contexts, self.job

    def _choose(self, weights: Any) -> None:
        only = self._only
        self.weights = [w for w in weights if w.trainable and (only is None or w in only)]
        self.contexts = contexts_of(self.hp, self.weights)
        self.is_planned = any(hp._plans_updates for hp in self.contexts)
        warn_if_no_optimizer(self.weights)

    def check_promises(self, arguments: Sequence[Value]) -> None:
        """Traces a plugin's `@fusible` `deltas` at the first step, so that a mistake shows at once."""
        checked, owners = self.hp._checked_cache, type(self.hp).__mro__
        if "deltas" not in checked:
            self.plan()
        if self.job is not None and "deltas" not in checked:
            if sum("deltas" in vars(owner) for owner in owners) > 1 and not self.job.obstacle:
                with LOCK:
                    self.job.trace(self.body, arguments)
            checked.add("deltas")

    def also_compute(self, node: Node) -> None:
        """Adds a node to the forward pass, for its effects alone."""
        self.aux = [*self.aux, node]
        self.computation = Computation(self.roots + self.aux)
        self.job = self.job and self._job()

    def compile_at_once(self) -> None:
        self.is_urgent = True
        if self.job is not None:
            self.job.urgent = True

    def obstacles(self) -> list[str]:
        """The overrides that keep the step from being one native call."""
        found: list[str] = self.leader()._python_overrides_cache["deltas"]
        for kind in {type(running.owner) for running in self._statistics()}:
            found = found + unfused_overrides(kind, "update_statistic")
        idle = {hp for hp, plan in self.plans.items() if not plan.updates}
        weights = [*self.weights, *(w for plan in self.plans.values() for w in plan.waiting)]
        updating = [hp for hp in self.contexts if hp not in idle]
        return found + python_overrides(updating, [w for w in weights if w.hp not in idle])

    def leader(self) -> Any:
        """The context that finds the deltas."""
        return next((hp for hp in self.contexts if hp._leads_steps), self.hp)

    def _job(self) -> Job | None:
        if self.is_taped or self.obstacles():
            return None
        places = {
            leaf: at for at, leaf in enumerate(self.computation.inputs) if type(leaf) is Running
        }
        moving = [places[leaf] for leaf in self._statistics() if self._moves(leaf)]
        purpose = (len(self.roots), *[weight.source for weight in self.weights], *moving)
        purpose += tuple(plan.key for plan in self.plans.values())
        operations = OPERATIONS_PER_UPDATE * len(self.weights)
        job = self.computation.job(self.hp.executor, purpose, operations)
        job.urgent |= self.is_urgent
        return job

    def run(self, arguments: Sequence[Value]) -> Any:
        """Takes the step, and gives what `train` returns."""
        try:
            for hp in self.contexts:
                if hp.hooks.implemented:
                    break
            else:
                if self.job is not None and not self.is_planned:
                    with LOCK:
                        return self._result(self.job.run(self.body, arguments))
            if self.is_taped:
                return self._run_taped(arguments)
            return self._run_observed(arguments)
        except Exception as error:
            if not isinstance(self.loss, Node) or self.loss.hp is None or is_weight(self.loss):
                raise
            return self.loss.handle_exception(error)  # type: ignore[attr-defined]

    def _run_observed(self, arguments: Sequence[Value]) -> Any:
        def act() -> Any:
            wants_deltas = any("after_deltas" in hp.hooks.implemented for hp in self.contexts)
            with LOCK:
                self.plan()
                try:
                    if self.job is not None and not wants_deltas:
                        return self._result(self.job.run(self.body, arguments))
                    with np.errstate(all="ignore"):
                        return self._result(
                            atomically(lambda: [copy_out(x) for x in self.body(*arguments)])
                        )
                except NonFiniteError as error:
                    for plan in self.plans.values() if self._has_deltas else ():
                        plan.fail(error)
                    raise

        return observed(self.contexts, act, lambda result: result[0] if self.has_aux else result)

    def _run_taped(self, arguments: Sequence[Value]) -> Any:
        """Which weights an instance uses is known only once it has run forward."""
        self.hp.executor.note_interpreted("a plugin's own `DeepLearning` instance takes part")
        with LOCK:
            run = self._new_run(arguments)
            tape = within(active, run, self.hp.forward, self.loss)
            self._choose(run.reached)
            self._begun = run
            may_change = any("before_train" in hp.hooks.implemented for hp in self.contexts)
            self.tape = None if may_change else tape
            return self._run_observed(arguments)

    def _new_run(self, arguments: Sequence[Value]) -> Run:
        begun, self._begun = self._begun, None
        pairs = zip(self.computation.arguments, arguments, strict=True)
        return begun or Run(
            True, self.outer | {leaf: x for leaf, x in pairs if x is not None}, step=self
        )

    def arguments(self, bound: dict[Node, Value]) -> list[Value]:
        """A taped step leaves its instances for the tapes to run."""
        return self.computation.argument_values(bound, lazily=self.is_taped)

    def body(self, *arguments: Value) -> list[Value]:
        run = self._new_run(arguments)

        def diagnose(weight: Any) -> NonFiniteError | None:
            inputs = self.computation.input_values(
                self.computation.argument_values(run.bound), True, True
            )
            if weight is None:
                return diagnosis.non_finite_value(self.computation, inputs, len(self.roots))
            return diagnosis.non_finite_delta(self.computation, inputs, len(self.roots), weight)

        def update(deltas: Deltas) -> None:
            self._has_deltas = True
            update_contexts(deltas, self.plans, by_loss)

        self.aux_values, self._has_deltas = None, False
        with assigned(active, run):
            losses = next(
                filter(None, (plan.losses() for plan in self.plans.values())), [self.loss]
            )
            values, by_loss = zip(
                *[self.leader().deltas(loss, list(self.weights)) for loss in losses], strict=True
            )
            value, deltas = reduce(_added_values, values), reduce(_added_deltas, by_loss)
            aux = values_within(self.aux, run) if self.aux_values is None else self.aux_values
            self.aux_values = None
            finish(self.contexts, value, deltas, diagnose, update)
            run.move_streams()
            self._move_statistics(run)
            require_finite_writes()
        if self.is_taped:
            self._value = value
            return list(aux)
        leaves = flatten_tree(value)[0]
        return [
            *(
                fitted(x, root.spec, "The value")
                for x, root in zip(leaves, self.roots, strict=True)
            ),
            *aux,
        ]

    def _statistics(self) -> list[Running]:
        """In the order that their models were called."""
        found = [leaf for leaf in self.computation.inputs if type(leaf) is Running]
        return sorted(found, key=lambda running: running.birth)

    def _moves(self, running: Running) -> bool:
        """A statistic moves with its model's weights. If it has none, with the model itself."""
        if running.owner is None:
            return True
        if own := running.owner._own_weights():
            return not set(self.weights).isdisjoint(own)
        return bool(running.owner.trainable) and is_within(running.owner, self._given_only)

    def _move_statistics(self, run: Run) -> None:
        for node in sorted(run.observed, key=lambda node: node.operands[1].birth):
            running, momentum = node.operands[1], dict(node.params)["momentum"]
            if type(running) is not Running or not self._moves(running):
                continue
            if running.owner is None:
                running.source.write(moved(running.source.read(), run.observed[node], momentum))
            else:
                running.owner.update_statistic(running.name, run.observed[node], momentum)

    def _result(self, arrays: Sequence[Value]) -> Any:
        if self.structure is None and not (self.has_aux or self.is_taped):
            return arrays[0] if arrays[0].ndim else arrays[0][()]
        leaves = iter([array if array.ndim else array[()] for array in arrays])
        value = self._value if self.is_taped else unflatten_tree(self.structure, leaves)
        return (value, unflatten_tree(self.aux_structure, leaves)) if self.has_aux else value

    def watch_growth(self) -> None:
        """Warns once if each step drags in more of the layers that earlier steps trained."""
        if self.job is not None and self.job.compiled():
            return
        history = self.hp._growth_cache
        old = 0
        for node in self.computation.nodes:
            if node.operands:
                old += node.trained
                node.trained = True
        history[:] = [*history, old] if history and old > history[-1] else [old]
        if len(history) > _GROWTH_TOLERATED and "growth" not in self.hp._checked_cache:
            self.hp._checked_cache.add("growth")
            warn(
                "The graph grows at every step, through layers that were already trained. To carry "
                "a value on, take it as an array: `value, state = loss.train(aux=state)`."
            )
        del history[: -_GROWTH_TOLERATED - 1]


def _added_values(left: Any, right: Any) -> Any:
    leaves, structure = flatten_tree(left)
    return unflatten_tree(structure, map(operator.add, leaves, flatten_tree(right)[0]))


def _added_deltas(left: Deltas, right: Deltas) -> Deltas:
    return {**left, **{w: left[w] + delta if w in left else delta for w, delta in right.items()}}


def find_deltas(hp: Any, loss: Any, weights: Sequence[Any]) -> tuple[Any, dict[Any, Value]]:
    """The value of `loss`, and its derivative by each of `weights` that it depends on."""
    run = active.get() or Run(training=True)
    step = run.step if isinstance(run.step, Step) else None
    if step is not None and loss is step.loss:
        layers = None if step.is_taped else (step.roots, step.structure)
        computation = step.computation
    else:
        layers = layers_of(hp, loss)
        computation = Computation([*(layers[0] if layers else []), *(step.aux if step else [])])
    if layers is None or computation.has_foreign:
        return _deltas_by_tape(hp, loss, weights, run, step)

    gradient = Gradient(hp, computation, len(layers[0]), weights)
    arguments = computation.argument_values(run.bound)
    run.streams.update(computation.streams)
    if is_tracing():
        results = gradient.body(*arguments)
    else:
        with LOCK:
            job = gradient.job()
            job.urgent = job.urgent or (step is not None and step.is_urgent)
            results = [
                x if x is None or x.ndim else x[()] for x in job.run(gradient.body, arguments)
            ]
    if run.step is None:
        advance(computation.streams, stepping=True)
    outputs = len(computation.roots)
    if step is not None and step.aux_values is None:
        step.aux_values = results[len(layers[0]) : outputs]
    for (node, _), statistic in zip(computation.observations, results[outputs:], strict=False):
        run.observed.setdefault(node, statistic)
    found = zip(gradient.weights, results[outputs + len(computation.observations) :], strict=True)
    return unflatten_tree(layers[1], results), {w: delta for w, delta in found if delta is not None}


def _deltas_by_tape(
    hp: Any, loss: Any, weights: Sequence[Any], run: Run, step: Step | None
) -> tuple[Any, dict[Any, Value]]:
    collected: dict[Any, Value] = {}
    taping = replace(run, training=True, collected=collected)
    with LOCK:
        tape = None
        if step is not None and loss is step.loss:
            tape, step.tape = step.tape, None
        if tape is None:
            tape = within(active, taping, hp.forward, loss)
        within(active, taping, tape.backward, map_tree(_one_like, tape.data))
        if run.step is None:
            run.move_streams()
    return tape.data, {weight: collected[weight] for weight in weights if weight in collected}


def _one_like(data: Any) -> Any:
    return np.ones_like(data)[()] if isinstance(data, np.ndarray | np.generic) else 1.0
