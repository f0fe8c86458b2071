"""Runs, at each call, what a symbolic function's body asked for."""

from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import NamedTuple

from toolz import compose

from dlplugins.core.errors import TracingError
from dlplugins.core.factory import Factory
from dlplugins.core.trees import Branch, flatten_tree, unflatten_tree
from dlplugins.graph.guards.conditions import Guard, Guards
from dlplugins.graph.locking import in_order, locked
from dlplugins.graph.op import as_input
from dlplugins.graph.op_types import calls_users_code
from dlplugins.plugins.runtime import Runtime
from dlplugins.runtime.computation import Computation
from dlplugins.runtime.evaluation import Prediction
from dlplugins.runtime.families import SizedCall
from dlplugins.runtime.protocols import Evaluator, Values
from dlplugins.runtime.step import Step
from dlplugins.symbolic.recording import Recording

_Gather = Callable[[Values], Values]

_BRIEF_ELEMENTS = 4096


class Shortcut(NamedTuple):
    run: Callable[[Values], Values | None]
    gather: _Gather | None
    finish: Callable[[Values], object]
    takes_gpu_arrays: bool


@cache
def _plain_context() -> Runtime:
    """Runs functions that use no weights, and so belong to no context."""
    return Factory(Runtime).new()


class Replay:
    """The steps of one signature, in order, and then the outputs and the updates.

    Values live in one list: the arguments, and then each step's results.
    """

    def __init__(
        self, recording: Recording, returned: object, training: bool | None, is_hot: bool
    ) -> None:
        self.assumptions = recording.assumptions
        leaves, self._structure = flatten_tree(returned)
        outputs, effects = [as_input(leaf) for leaf in leaves], recording.effects
        results = [node for _, nodes in recording.steps for node in nodes]
        self._positions = {node: at for at, node in enumerate([*recording.placeholders, *results])}
        self._given, self._count = len(recording.placeholders), len(outputs)
        self._steps = [(x, self._gatherer(x.hp, x.computation)) for x, _ in recording.steps]
        for step, _ in self._steps if is_hot else ():
            step.hint_hot()

        self._prediction: Prediction | None = None
        if set(outputs) <= set(results) and not (effects.updates or effects.fired):
            self._outputs = [self._positions[node] for node in outputs]
            return
        tokens = [effects.token] * effects.fired
        computation = Computation([*outputs, *tokens, *effects.updates.values()])
        if effects.updates and training is None and computation.has_mode:
            raise TracingError(
                "This function updates a variable, and uses a layer that depends on the mode, such "
                "as dropout. Say which you mean: `compile(training=True)` or `training=False`."
            )
        hp = computation.context() or _plain_context()
        written = tuple(variable.source for variable in effects.updates)
        self._prediction = Prediction(hp, computation, bool(training), written)
        self._prediction.job.usage.is_hot |= is_hot
        self._gather = self._gatherer(hp, computation)

    def _gatherer(self, hp: Evaluator, computation: Computation) -> _Gather | None:
        """Picks a computation's arguments from the values. None if they are the call's own."""
        wanted = {at: leaf for at, leaf in enumerate(computation.arguments) if leaf.source is None}
        if any(leaf not in self._positions for leaf in wanted.values()):
            raise TracingError("A `@symbolic` function used a layer kept from another trace.")
        picks = [(at, self._positions[leaf]) for at, leaf in wanted.items()]
        captured = [*map(hp.executor.backend.resident, computation.argument_values({}, True))]
        if len(captured) == self._given and picks == [(at, at) for at in range(self._given)]:
            return None

        def gather(values: Values) -> Values:
            arguments = captured.copy()
            for at, position in picks:
                arguments[at] = values[position]
            return arguments

        return gather

    def run(self, arguments: Values) -> object:
        values = list(arguments)
        for step, gather in self._steps:
            results = flatten_tree(step.run(gather(values) if gather else arguments))[0]
            if len(results) != len(step.results):
                return None  # A `handle_exception` swallowed the step, and its results with it.
            values += results
        prediction = self._prediction
        if prediction is None:
            return unflatten_tree(self._structure, [values[at] for at in self._outputs])
        return self._returned(prediction.run(self._gather(values) if self._gather else arguments))

    def _returned(self, arrays: Values) -> object:
        return unflatten_tree(self._structure, [x if x.ndim else x[()] for x in arrays])

    def shortcut(self, guards: Guards) -> Shortcut | None:
        """If a call is one native run. Adds to `guards` what must hold for that to remain so."""
        prediction, count = self._prediction, self._count
        if prediction is not None and not self._steps:
            call, gather, domains = prediction.job.compiled(), self._gather, prediction.job.domains
            if prediction.computation.streams:
                gather = compose(prediction.with_keys, gather) if gather else prediction.with_keys
        elif prediction is None and len(self._steps) == 1:
            ((step, gather),) = self._steps
            is_plain = self._outputs == list(range(self._given, len(self._positions)))
            is_plain &= not (step.is_planned or any(hp.hooks.implemented for hp in step.contexts))
            call, domains = step.job.compiled() if step.job and is_plain else None, step.domains
            for hp in step.contexts:
                guards.add(id(hp), Guard("not {0}.implemented", (hp.hooks,), "a hook"))
        else:
            return None
        if call is None:
            return None
        guards.extend(call.assumptions.guards)
        if isinstance(call, SizedCall):
            guards.add(id(call), Guard("{0}.left > 0", (call.budget,), "the choice of code"))
        for domain in (*self.assumptions.domains, *call.assumptions.domains):
            guards.add(domain, Guard("{0}.settings == {1}", (domain, domain.settings), "a setting"))
        finish: Callable[[Values], object] = self._returned
        if self._structure == Branch(tuple, tuple(range(count)), (None,) * count):
            finish = lambda arrays: tuple([x if x.ndim else x[()] for x in arrays[:count]])  # noqa: E731
        elif self._structure is None:
            finish = itemgetter(0) if call.traced.results[0].shape else lambda xs: xs[0][()]
        only_reads = prediction is not None and prediction.only_reads
        is_brief = prediction is None or prediction.job.usage.elements < _BRIEF_ELEMENTS
        is_brief = is_brief and not calls_users_code(call.traced.program)
        run = locked(in_order([*domains, *call.domains]), call.__call__, only_reads, is_brief)
        return Shortcut(run, gather, finish, call.backend.takes_gpu_arrays)

    @property
    def runs(self) -> list[Step | Prediction]:
        return [*(step for step, _ in self._steps), *filter(None, [self._prediction])]
