"""Evaluates layers on the spot, for `predict` and for branches in Python."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dlplugins.core.errors import BoundsError, UnsupportedError
from dlplugins.graph.cell import LOCK, Cell, clock, current, refuse_if_traced, within
from dlplugins.graph.node import Node
from dlplugins.graph.op import INPUT
from dlplugins.graph.op_types import Hosted
from dlplugins.graph.spec import Value
from dlplugins.graph.state import storable
from dlplugins.runtime.computation import Computation, Run, active, advance
from dlplugins.runtime.diagnosis import locate

# A graph that repeats this many nodes of an earlier look is taken for a loop that looks as it goes.
_REPEATS_TOLERATED = 24


class _Look(NamedTuple):
    """Good for as long as no cell changes, and in one mode."""

    moment: object
    value: Value = None


def look(hp: Any, roots: Sequence[Node], training: bool | None) -> Sequence[Value]:
    """The values of `roots`. With no mode, layers that depend on one are refused."""
    refuse_if_traced("evaluate a layer, as `predict()` and `bool(layer)` do")
    with LOCK:
        # Writes that are still pending do not move the clock, so nothing is reused under them.
        moment = object() if current.get() else (clock.commits, training)

        def is_known(node: Node) -> bool:
            return (
                node.look is not None and node.look.value is not None and node.look.moment == moment
            )

        computation = Computation(roots, is_known)
        if training is None and (computation.has_mode or computation.streams):
            raise UnsupportedError(
                "This layer depends on randomness or on the mode, so Python cannot branch on it. "
                "Use `cond` or `np.where`, or branch on `layer.predict()`."
            )
        outer = active.get()
        known = {node: node.look.value for node in computation.arguments if node.op is not INPUT}
        run = Run(bool(training), outer.bound | known if outer else dict(known))
        arguments = within(active, run, computation.argument_values, run.bound)
        advance(
            (stream for stream in run.streams if stream not in computation.streams), stepping=False
        )
        if (known or _continues(computation, moment)) and _is_repeatable(hp, computation):
            hp.executor.note_interpreted("Python looks at its values as it is built")
            return _remembering(
                computation, computation.input_values(arguments, run.training, False), moment
            )
        mark = _Look(moment)
        # In Python 3.12, a Ctrl-C at an `if` that ends this loop would leave the lock held.
        for node in filter(lambda node: node.operands, computation.nodes):
            node.look = mark
        return Prediction(hp, computation, run.training).run(arguments)


class Prediction:
    """A forward run. The computation's last roots are new values for the cells in `written`."""

    def __init__(
        self, hp: Any, computation: Computation, training: bool, written: tuple[Cell, ...] = ()
    ) -> None:
        self.computation, self.training = computation, training
        self._hp, self._written = hp, written
        self.job = computation.job(hp.executor, ("predict", training, written))

    def run(self, arguments: Sequence[Value]) -> Sequence[Value]:
        return self.job.run(self._body, arguments)

    def _body(self, *arguments: Value) -> list[Value]:
        computation = self.computation
        with computation.inspected_by(self._hp):
            results = run_forward(
                computation, computation.input_values(arguments, self.training, stepping=False)
            )
        advance(computation.streams, stepping=False)
        count = len(results) - len(self._written)
        for cell, value in zip(self._written, results[count:], strict=True):
            cell.write(storable(value, "a shared variable"))
        return results[:count]


def run_forward(computation: Computation, inputs: Sequence[Value]) -> list[Value]:
    try:
        return computation.program(*inputs)
    except BoundsError as error:
        locate(error, computation, inputs)
        raise


def values_within(roots: Sequence[Node], step: Run) -> list[Value]:
    """Evaluates layers as part of a step that is under way."""
    computation = Computation(roots)
    step.streams.update(computation.streams)
    return run_forward(
        computation, computation.input_values(computation.argument_values(step.bound), True, True)
    )


def _is_repeatable(hp: Any, computation: Computation) -> bool:
    """Whether a value may be reused: not if it is random, or if Python must see it computed."""
    calls_python = any(isinstance(node.op, Hosted) and node.params for node in computation.nodes)
    return not (computation.has_foreign or computation.streams or hp.inspects or calls_python)


def _continues(computation: Computation, moment: object) -> bool:
    def is_marked(node: Node) -> bool:
        return node.look is not None and node.look.moment == moment

    return (
        not all(is_marked(root) for root in computation.roots if root.operands)
        and sum(map(is_marked, computation.nodes)) >= _REPEATS_TOLERATED
    )


def _remembering(computation: Computation, inputs: Sequence[Value], moment: object) -> list[Value]:
    """Interprets, and leaves each node its value, so that the next look computes only what is new."""
    with np.errstate(all="ignore"):
        values = computation.program.values(inputs)
    for node, value in zip(computation.nodes, values, strict=True):
        if node.operands and not isinstance(value, tuple):
            node.look = _Look(moment, value)
    return [np.array(values[slot], order="C") for slot in computation.program.outputs]
