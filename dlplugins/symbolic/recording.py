"""The transaction under which a symbolic function's body runs, once for many calls."""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from dlplugins.core.errors import TracingError
from dlplugins.core.trees import unflatten_tree
from dlplugins.graph.arrays import copy_out
from dlplugins.graph.cell import Cell, Setting, assigned, current, within
from dlplugins.graph.node import Node
from dlplugins.graph.op import input_node
from dlplugins.graph.spec import Spec, Value, spec_of
from dlplugins.graph.tracing import Tracing
from dlplugins.ops import effects
from dlplugins.runtime.computation import Computation, Run, active
from dlplugins.runtime.step import Step

CONSTANTS = Setting(0)
"""Counts the constants that have been loaded: a trace keeps the array of each that it uses."""


class Recording(Tracing):
    """Each `train()` is noted, and gives placeholders for its results."""

    defers = True

    def __init__(
        self, arguments: Sequence[Value], variables: dict[Any, Any], training: bool
    ) -> None:
        super().__init__()
        self.placeholders = [input_node(spec_of(argument)) for argument in arguments]
        self.consult(CONSTANTS)
        self.variables = variables
        """The shared variables that the body has made, by call site."""
        self.effects = effects.Effects(effects.first_token())
        self.steps: list[tuple[Step, list[Node]]] = []
        self.frame: FrameType | None = None
        self._training = training
        self._initial: dict[Node, Value] = dict(zip(self.placeholders, arguments, strict=True))
        self._trained: dict[Node, Node] = {}

    def run(self, body: Callable[..., Any]) -> Any:
        self.frame = sys._getframe()
        try:
            return within(current, self, self._with_effects, body)
        finally:
            self.frame = None

    def _with_effects(self, body: Callable[..., Any]) -> Any:
        with assigned(effects.scope, self.effects):
            return body(*self.placeholders)

    def write(self, cell: Cell, value: Value) -> None:
        self.refuse("assign to a weight, `State` or a variable; `add_update` changes a variable")

    def refuse(self, action: str) -> None:
        raise TracingError(
            f"The body of a `@symbolic` function runs only once, so it cannot {action}. "
            "Do that outside the function, or return the layer. To branch, use `cond`."
        )

    def defer(self, step: Step) -> Any:
        if not step.roots:
            self.refuse("train what is not a layer; wrap it, as in `hp.DoubleLayer(thing)`")
        if effects.scope.get() is not self.effects:
            self.refuse("call `train()` inside a scan or a cond")
        if self.effects.fired:  # The traces so far see the values that this step does.
            step.also_compute(self.effects.token)
            self.effects.token = self.effects.start
        results = [input_node(Spec(root.shape, root.dtype)) for root in step.results]
        self.steps.append((step, results))
        self._trained.update(zip(results, step.results, strict=True))
        leaves = iter(results)
        value = unflatten_tree(step.structure, leaves)
        return (value, unflatten_tree(step.aux_structure, leaves)) if step.has_aux else value

    def initial_value(self, node: Node, training: bool | None = None) -> Value:
        """From the first call's arguments, and from weights and variables as they were before it."""
        computation = Computation([node])
        for leaf in computation.arguments:
            if leaf in self._trained and leaf not in self._initial:
                self._initial[leaf] = self.initial_value(self._trained[leaf], training=True)
            elif leaf.at_first is not None and leaf not in self._initial:
                self._initial[leaf] = self.initial_value(leaf.at_first())
        run = Run(self._training if training is None else training, dict(self._initial))
        with assigned(current, None), assigned(active, run), np.errstate(all="ignore"):
            inputs = computation.input_values(
                computation.argument_values(run.bound), run.training, bool(training)
            )
            return copy_out(computation.quiet_program()(*inputs)[0])
