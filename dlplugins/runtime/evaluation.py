"""Forward runs: `predict`, and the values that Python branches on while it builds a graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dlplugins.core.errors import BoundsError, UnsupportedError
from dlplugins.graph.arrays import copy_out
from dlplugins.graph.cell import Cell, assigned, current, is_tracing, refuse_if_traced
from dlplugins.graph.locking import Domain, exclusively, shared
from dlplugins.graph.node import Node, births
from dlplugins.graph.op import filled
from dlplugins.graph.spec import Value
from dlplugins.graph.state import storable
from dlplugins.graph.waiting import holding
from dlplugins.ops.bodies import enclosing_bodies
from dlplugins.runtime.computation import Computation, Run, active
from dlplugins.runtime.diagnosis import locate
from dlplugins.runtime.finiteness import require_finite_writes
from dlplugins.runtime.job import interpret
from dlplugins.runtime.policy import Usage
from dlplugins.runtime.protocols import Evaluator, Values

Examples = dict[Node, Callable[[], Value]]

# A graph that repeats this many nodes of the last one is taken for a loop that looks as it goes.
_REPEATS_TOLERATED = 24


class Evaluated(NamedTuple):
    """A context's last evaluation. It is good for as long as no cell changes, and in one mode."""

    training: bool | None
    commits: dict[Domain, int]
    births: range
    """Of its nodes."""
    values: dict[Node, Value]

    def is_stale(self) -> bool:
        return any(domain.commits != count for domain, count in list(self.commits.items()))


class Prediction:
    """A forward run. The computation's last roots are new values for the cells in `written`."""

    def __init__(
        self, hp: Evaluator, computation: Computation, training: bool, written: Sequence[Cell] = ()
    ) -> None:
        self.computation, self._training = computation, training
        self._hp, self._written = hp, written
        self.job = computation.job(
            hp, ("predict", training, *written), Usage(computation.program), written
        )

    @property
    def only_reads(self) -> bool:
        """Whether other threads may predict at the same time."""
        is_alone = self._written or self._hp.inspects or self._hp.executor.backend.domain
        return not (is_alone or self.job.calls_users_code)

    def with_keys(self, arguments: Values) -> Values:
        """Random keys are arguments, so that a prediction need write no cell."""
        return [*arguments, *(stream.next_prediction() for stream in self.computation.streams)]

    def run(self, arguments: Values) -> Values:
        job, arguments = self.job, self.with_keys(arguments)
        if not self.only_reads:
            return exclusively(job.domains, job.run, self._body, arguments)
        if (call := job.compiled()) is None:
            mutex, due = self._hp.executor.domain.mutex, job.compile_if_due
            call = holding(mutex, lambda: job.compiled() or due(self._body, arguments))

        def read() -> Values:
            results = call(arguments) if call and call.assumptions.hold() else None
            return interpret(self._body, arguments) if results is None else results

        return shared(job.domains, read)

    def run_remembering(self, arguments: Values, known: dict[Node, Value]) -> list[Value]:
        """Interprets, and adds each value to `known`, so that the next run computes only what is new."""
        program, nodes = self.computation.program, self.computation.nodes
        with np.errstate(all="ignore"):
            values = program.values(self.computation.input_values(arguments, self._training, False))
        pairs = zip(nodes, values, strict=True)
        known.update((node, x) for node, x in pairs if node.operands and not isinstance(x, tuple))
        return [np.array(values[slot], order="C") for slot in program.outputs]

    def _body(self, arguments: Values) -> list[Value]:
        computation, count = self.computation, len(self.computation.arguments)
        keys = dict(zip(computation.streams, arguments[count:], strict=True))
        with computation.inspected_by(self._hp):
            inputs = computation.input_values(arguments[:count], self._training, False, keys)
            results = _run_forward(computation, inputs)
        count = len(results) - len(self._written)
        for cell, value in zip(self._written, results[count:], strict=True):
            cell.write(storable(value, "a shared variable"))
        if weights := [cell for cell in self._written if cell.owner]:
            require_finite_writes(weights, in_step=False)
        return results[:count]

    @property
    def hp(self) -> Evaluator:
        return self._hp

    @property
    def body(self) -> Callable[[Values], list[Value]]:
        return self._body


def evaluate(hp: Evaluator, roots: Sequence[Node], training: bool | None) -> Values:
    """The values of `roots`. With no mode, layers that depend on one are refused."""
    refuse_if_traced("evaluate a layer, as `predict()` and `bool(layer)` do")
    executor, last = hp.executor, hp.executor.evaluated
    # Writes that are still pending do not move the clock, so nothing is reused under them.
    if last and (last.training != training or last.is_stale() or current.get()):
        last = None
    computation = Computation(roots, last.values.__contains__ if last and last.values else None)
    if training is None and (computation.has_mode or computation.streams):
        raise UnsupportedError(
            "This layer depends on randomness or on the mode, so Python cannot branch on it. "
            "Use `cond` or `np.where`, or branch on `layer.predict()`."
        )
    known = {x: last.values[x] for x in computation.arguments if x.operands} if last else {}
    outer = active.get()
    arguments = computation.argument_values((outer.bound if outer else {}) | known)
    prediction = Prediction(hp, computation, bool(training))
    domains = prediction.job.domains
    is_repeatable = not (computation.streams or hp.inspects or prediction.job.calls_users_code)
    commits = {domain: domain.commits for domain in domains}
    if last and is_repeatable and (known or _continues(computation, last.births)):
        executor.note_interpreted(lambda: "Python looks at its values as it is built")
        last.commits.update(commits | last.commits)
        return exclusively(domains, prediction.run_remembering, arguments, last.values)
    first = min([node.birth for node in computation.nodes if node.operands], default=0)
    made = Evaluated(training, commits, range(first, next(births)), {})
    executor.evaluated = None if current.get() else made
    return prediction.run(arguments)


def _continues(computation: Computation, earlier: range) -> bool:
    repeats = [node.birth in earlier for node in computation.nodes if node.operands]
    return not all(repeats) and sum(repeats) >= _REPEATS_TOLERATED


def _run_forward(computation: Computation, inputs: Values) -> list[Value]:
    try:
        return computation.running_program(*inputs)
    except BoundsError as error:
        locate(error, computation, inputs)
        raise


def values_within(roots: Sequence[Node], step: Run, is_repeat: bool = False) -> list[Value]:
    """Evaluates layers as part of a step that is under way. A repeat fires no traces."""
    computation = Computation(roots)
    step.streams.update(computation.streams)
    inputs = computation.input_values(computation.argument_values(step.bound), True, True)
    with step.drawing(at_once=False):
        return (
            computation.quiet_program()(*inputs) if is_repeat else _run_forward(computation, inputs)
        )


def example_of(node: Node, known: Examples, training: bool, stepping: bool) -> Value:
    """Its value now, to no effect. A placeholder is as `known`, as at a scan's first turn, or ones."""
    computation, bound = Computation([node]), {}
    firsts = {x: first for body in enclosing_bodies.get() for x, first in body.firsts.items()}
    for leaf in (leaf for leaf in computation.arguments if leaf.source is None):
        if leaf in firsts:
            bound[leaf] = example_of(firsts[leaf](), known, training, stepping)
        else:
            bound[leaf] = known[leaf]() if leaf in known else filled(leaf.spec, 1)
    untraced = None if is_tracing() else current.get()
    with assigned(current, untraced), np.errstate(all="ignore"):
        inputs = computation.input_values(computation.argument_values(bound), training, stepping)
        return copy_out(computation.quiet_program()(*inputs)[0])
