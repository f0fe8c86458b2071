"""Runs a symbolic function's body once, and replays what it asked for."""

import pickle
import random
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from dlplugins.core.errors import TracingError
from dlplugins.core.factory import Factory
from dlplugins.core.trees import flatten_tree, unflatten_tree
from dlplugins.graph.cell import LOCK, Cell, assigned, current
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_input, input_node
from dlplugins.graph.spec import Spec, Value
from dlplugins.graph.tracing import Tracing
from dlplugins.plugins.formulas import Formula, Run, active
from dlplugins.plugins.looking import evaluate, prediction_job
from dlplugins.plugins.runtime import Runtime
from dlplugins.plugins.step import Step


class Recording(Tracing):
    """Each `train()` is noted, and gives placeholders for its results."""

    defers = True

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[Step, list[Node]]] = []
        self.models: dict[int, Any] = {}

    def write(self, cell: Cell, value: Value) -> None:
        self.refuse("assign to a weight, `State` or a hyperparameter")

    def refuse(self, action: str) -> None:
        raise TracingError(
            f"The body of a `@symbolic` function runs only once, so it cannot {action}. "
            "Do that outside the function, or return the layer."
        )

    def defer(self, step: Step) -> Any:
        if not step.roots:
            self.refuse("train what is not a layer; wrap it, as in `hp.DoubleLayer(thing)`")
        results = [input_node(Spec(root.shape, root.dtype)) for root in step.formula.roots]
        self.steps.append((step, results))
        leaves = iter(results)
        value = unflatten_tree(step.structure, leaves)
        return (value, unflatten_tree(step.aux_structure, leaves)) if step.has_aux else value


@cache
def _plain_context() -> Runtime:
    """Runs functions that use no weights, and so belong to no context."""
    return Factory(Runtime).new()


class Replay:
    """The steps of one signature, in order, and then the outputs.

    Values live in one list: the arguments, what the body captured, and each step's results.
    """

    def __init__(
        self, body: Callable[..., Any], specs: Sequence[Spec], training: bool, urgent: bool
    ) -> None:
        recording, placeholders = Recording(), [input_node(spec) for spec in specs]
        with assigned(current, recording):
            returned = _without_random_draws(body, placeholders)
        self.assumptions, self.models = recording.assumptions, list(recording.models.values())
        self._training = training
        leaves, self._structure = flatten_tree(returned)
        outputs = [as_input(leaf) for leaf in leaves]
        results = [node for _, nodes in recording.steps for node in nodes]
        self._formula = None if set(outputs) <= set(results) else Formula(outputs)

        formulas = [step.formula for step, _ in recording.steps] + [self._formula]
        captured = {
            leaf: leaf.source if isinstance(leaf.source, np.ndarray | int | float) else None
            for formula in filter(None, formulas)
            for leaf in formula.arguments
            if leaf.source is not None
        }
        self._captured = list(captured.values())
        positions = {node: at for at, node in enumerate([*placeholders, *captured, *results])}

        def find(nodes: Sequence[Node]) -> list[int]:
            if any(node not in positions for node in nodes):
                raise TracingError("A `@symbolic` function used a layer kept from another trace.")
            return [positions[node] for node in nodes]

        self._steps = [(step, find(step.formula.arguments)) for step, _ in recording.steps]
        self._outputs = find(outputs if self._formula is None else self._formula.arguments)
        if self._formula is not None:
            hp = next((node.hp for node in self._formula.nodes[::-1] if node.hp), _plain_context())
            self._job = prediction_job(hp, self._formula, training)
            self._job.urgent |= urgent
        for step, _ in self._steps if urgent else ():
            step.compile_at_once()
        self.run = self._run
        if len(self._steps) == 1 and self._formula is None and len(outputs) == len(results) == 1:
            self._shorten()

    def _shorten(self) -> None:
        """The commonest function, `return loss.train()`, needs no list of values."""
        ((step, positions),) = self._steps
        if self._structure is None and step.structure is None and not step.has_aux:
            captured = self._captured

            def run(arguments: Sequence[Value]) -> Any:
                return step.run([*map([*arguments, *captured].__getitem__, positions)])

            self.run = run

    def _run(self, arguments: Sequence[Value]) -> Any:
        values = [*arguments, *self._captured]
        for step, positions in self._steps:
            results = flatten_tree(step.run([values[at] for at in positions]))[0]
            if len(results) != len(step.formula.roots):
                return None  # A `handle_exception` swallowed the step, and its results with it.
            values += results
        outputs = [values[at] for at in self._outputs]
        if self._formula is not None:
            with LOCK:
                if self._formula.has_foreign:
                    outputs = self._with_foreign(self._formula, outputs)
                arrays = evaluate(self._formula, self._job, outputs, self._training)
            outputs = [array if array.ndim else array[()] for array in arrays]
        return outputs[0] if self._structure is None else unflatten_tree(self._structure, outputs)

    def _with_foreign(self, formula: Formula, given: list[Value]) -> list[Value]:
        pairs = zip(formula.arguments, given, strict=True)
        bound = {leaf: value for leaf, value in pairs if value is not None}
        with assigned(active, Run(self._training, bound)):
            return formula.argument_values(bound)


def _without_random_draws(body: Callable[..., Any], placeholders: Sequence[Node]) -> Any:
    def states() -> tuple[Any, ...]:
        return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))

    before = states()
    returned = body(*placeholders)
    if states() != before:
        raise drew_randomly()
    return returned


def generator_state(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return pickle.dumps(generator)


def drew_randomly() -> TracingError:
    return TracingError(
        "The body of a `@symbolic` function drew from NumPy's or Python's random state, so every "
        "call would see the same draw. Draw outside, and pass the result as an argument."
    )
