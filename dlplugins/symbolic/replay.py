"""Runs, at each call, what a symbolic function's body asked for."""

from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

from dlplugins.core.errors import TracingError
from dlplugins.core.factory import Factory
from dlplugins.core.trees import Branch, flatten_tree, unflatten_tree
from dlplugins.graph.cell import LOCK, within
from dlplugins.graph.guards.conditions import Guard, Guards
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_input
from dlplugins.graph.spec import Value
from dlplugins.plugins.runtime import Runtime
from dlplugins.runtime.computation import Computation, Run, active
from dlplugins.runtime.evaluation import Prediction
from dlplugins.runtime.native_call import NativeCall
from dlplugins.symbolic.recording import Recording

Values = Sequence[Value]


@cache
def _plain_context() -> Runtime:
    """Runs functions that use no weights, and so belong to no context."""
    return Factory(Runtime).new()


def _gatherer(
    hp: Runtime, computation: Computation, known: Sequence[Node], given: int
) -> Callable[[Values], Values] | None:
    """From a list of values like `known`, a computation's arguments. None if they are the first `given`."""
    positions = {node: at for at, node in enumerate(known)}
    wanted = [(at, leaf) for at, leaf in enumerate(computation.arguments) if leaf.source is None]
    if any(leaf not in positions for _, leaf in wanted):
        raise TracingError("A `@symbolic` function used a layer kept from another trace.")
    picks = [(at, positions[leaf]) for at, leaf in wanted]
    captured = list(map(hp.executor.lasting, computation.argument_values({}, lazily=True)))
    if len(captured) == given and picks == [(at, at) for at in range(given)]:
        return None

    def gather(values: Values) -> Values:
        arguments = captured.copy()
        for at, position in picks:
            arguments[at] = values[position]
        return arguments

    return gather


class Replay:
    """The steps of one signature, in order, and then the outputs and the updates.

    Values live in one list: the arguments, and then each step's results.
    """

    def __init__(
        self, recording: Recording, returned: Any, training: bool | None, urgent: bool
    ) -> None:
        self.assumptions = recording.assumptions
        leaves, self._structure = flatten_tree(returned)
        outputs, effects = [as_input(leaf) for leaf in leaves], recording.effects
        results = [node for _, nodes in recording.steps for node in nodes]
        self._known, given = [*recording.placeholders, *results], len(recording.placeholders)
        self._given, self._count = given, len(outputs)
        self._steps = [
            (step, _gatherer(step.hp, step.computation, self._known, given))
            for step, _ in recording.steps
        ]
        for step, _ in self._steps if urgent else ():
            step.compile_at_once()

        self._prediction: Prediction | None = None
        if set(outputs) <= set(results) and not (effects.updates or effects.fired):
            positions = {node: at for at, node in enumerate(self._known)}
            self._outputs = [positions[node] for node in outputs]
            return
        computation = Computation(
            [*outputs, *[effects.token] * effects.fired, *effects.updates.values()]
        )
        if effects.updates and training is None and computation.has_mode:
            raise TracingError(
                "This function updates a variable, and uses a layer that depends on the mode, such "
                "as dropout. Say which you mean: `compile(training=True)` or `training=False`."
            )
        hp = next(
            (node.hp for node in computation.nodes[::-1] if node.hp is not None), _plain_context()
        )
        written = tuple(variable.source for variable in effects.updates)
        self._prediction = Prediction(hp, computation, bool(training), written)
        self._prediction.job.urgent |= urgent
        self._gather = _gatherer(hp, computation, self._known, given)

    def run(self, arguments: Values) -> Any:
        values = list(arguments)
        for step, gather in self._steps:
            if step.is_taped:
                step.outer = dict(zip(self._known, values, strict=False))
            results = flatten_tree(step.run(gather(values) if gather else arguments))[0]
            if len(results) != len(step.results):
                return None  # A `handle_exception` swallowed the step, and its results with it.
            values += results
        prediction = self._prediction
        if prediction is None:
            return unflatten_tree(self._structure, [values[at] for at in self._outputs])
        with LOCK:
            if prediction.computation.has_foreign:
                run = Run(prediction.training, dict(zip(self._known, values, strict=True)))
                arguments = within(active, run, prediction.computation.argument_values, run.bound)
            elif self._gather:
                arguments = self._gather(values)
            return self._returned(prediction.run(arguments))

    def _returned(self, arrays: Values) -> Any:
        return unflatten_tree(self._structure, [x if x.ndim else x[()] for x in arrays])

    def shortcut(
        self, guards: Guards
    ) -> "tuple[NativeCall, Callable[[Values], Values] | None, Callable[[Values], Any]] | None":
        """If a call is one native run: its routine, how to gather for it, and how to return from it.

        Adds to `guards` whatever else must stay as it is for that to remain true.
        """
        if (
            self._prediction is not None
            and not self._steps
            and not self._prediction.computation.has_foreign
        ):
            routine, gather = self._prediction.job.compiled(), self._gather
        elif self._prediction is None and len(self._steps) == 1:
            ((step, gather),) = self._steps
            in_order = self._outputs == list(range(self._given, len(self._known)))
            is_observed = step.is_planned or any(hp.hooks.implemented for hp in step.contexts)
            routine = step.job.compiled() if step.job and in_order and not is_observed else None
            for hp in step.contexts:
                guards.add(hp, Guard("not {0}.implemented", (hp.hooks,), "a hook"))
        else:
            return None
        count = self._count
        if routine is None:
            return None
        guards.extend(routine.assumptions.guards)
        if self._structure == Branch(tuple, tuple(range(self._count)), (None,) * self._count):
            return (
                routine,
                gather,
                lambda arrays: tuple([x if x.ndim else x[()] for x in arrays[:count]]),
            )
        if self._structure is not None:
            return routine, gather, self._returned
        return (
            routine,
            gather,
            _first if routine.program.output_specs[0].shape else _first_as_scalar,
        )


_first = itemgetter(0)


def _first_as_scalar(arrays: Values) -> Any:
    return arrays[0][()]
