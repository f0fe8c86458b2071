"""The transaction under which a symbolic function's body runs, once for many calls."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING

from dlplugins.core.errors import TracingError
from dlplugins.graph.arrays import on_host
from dlplugins.graph.cell import Cell, Setting, current, within
from dlplugins.graph.node import Node
from dlplugins.graph.op import input_node
from dlplugins.graph.spec import Spec, Value, spec_of
from dlplugins.graph.tracing import Tracing
from dlplugins.ops import effects
from dlplugins.runtime.evaluation import Examples, example_of
from dlplugins.runtime.step import Step

if TYPE_CHECKING:
    from dlplugins.symbolic.shared import SharedVariable

Body = Callable[..., object]
Variables = dict[Hashable, "SharedVariable"]
"""The shared variables that a body has made, by call site."""

CONSTANTS = Setting(0)
"""Counts the constants that have been loaded: a trace keeps the array of each that it uses."""


class Recording(Tracing):
    """Each `train()` is noted, and gives placeholders for its results."""

    defers = True

    def __init__(self, arguments: Sequence[Value], variables: Variables, training: bool) -> None:
        super().__init__()
        self.placeholders = [input_node(spec_of(argument)) for argument in arguments]
        self.consult(CONSTANTS)
        self.variables = variables
        self.effects = effects.Effects(effects.first_token())
        self.steps: list[tuple[Step, list[Node]]] = []
        self.frame: FrameType | None = None
        self._training = training
        pairs = zip(self.placeholders, arguments, strict=True)
        self.examples: Examples = {node: partial(on_host, argument) for node, argument in pairs}
        """For each placeholder, gives its value at the first call."""

    def run(self, body: Body) -> object:
        self.frame, scoped = inspect.currentframe(), partial(within, effects.scope, self.effects)
        try:
            return within(current, self, scoped, body, *self.placeholders)
        finally:
            self.frame = None

    def write(self, cell: Cell, value: Value) -> None:
        self.refuse(
            "assign to a weight, `State` or a variable; `add_update` changes one at the end"
        )

    def refuse(self, action: str) -> None:
        raise TracingError(
            f"The body of a `@symbolic` function runs only once, so it cannot {action}. "
            "Do that outside the function, or return the layer. To branch, use `cond`."
        )

    def defer(self, step: Step) -> object:
        if effects.scope.get() is not self.effects:
            self.refuse("call `train()` inside a scan or a cond")
        if self.effects.fired:  # The traces so far see the values that this step does.
            step.also_compute(self.effects.token)
            self.effects.token = self.effects.start
        results = [input_node(Spec(root.shape, root.dtype)) for root in step.results]
        self.steps.append((step, results))
        for result, layer in zip(results, step.results, strict=True):
            self.examples[result] = partial(example_of, layer, self.examples, True, True)
        return step.returned(results)

    def initial_value(self, node: Node) -> Value:
        """From the first call's arguments, and from weights and variables as they were before it."""
        return example_of(node, self.examples, self._training, stepping=False)
