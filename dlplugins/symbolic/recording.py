"""Runs a symbolic function's body once, and replays what it asked for."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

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

    Values live in one list: the arguments, and then each step's results.
    """

    def __init__(
        self, body: Callable[..., Any], specs: Sequence[Spec], training: bool, urgent: bool
    ) -> None:
        recording, placeholders = Recording(), [input_node(spec) for spec in specs]
        with assigned(current, recording):
            returned = body(*placeholders)
        self.assumptions, self.models = recording.assumptions, list(recording.models.values())
        self._training = training
        leaves, self._structure = flatten_tree(returned)
        outputs = [as_input(leaf) for leaf in leaves]
        results = [node for _, nodes in recording.steps for node in nodes]
        self._formula = None if set(outputs) <= set(results) else Formula(outputs)

        self._known = [*placeholders, *results]
        positions = {node: at for at, node in enumerate(self._known)}
        self._steps = [(step, _Arguments(step.formula, positions)) for step, _ in recording.steps]
        self._outputs = [positions.get(node, 0) for node in outputs]
        if self._formula is not None:
            hp = next((node.hp for node in self._formula.nodes[::-1] if node.hp), _plain_context())
            self._job = prediction_job(hp, self._formula, training)
            self._job.urgent |= urgent
            self._arguments = _Arguments(self._formula, positions)
        for step, _ in self._steps if urgent else ():
            step.compile_at_once()
        self.run = self._run
        if len(self._steps) == len(outputs) == len(results) == 1 and self._formula is None:
            ((step, gather),) = self._steps
            # The commonest function, `return loss.train()`, needs no list of values.
            if self._structure is step.structure is None and not (step.has_aux or step.is_taped):
                self.run = lambda arguments: step.run(gather(arguments))

    def _run(self, arguments: Sequence[Value]) -> Any:
        values = list(arguments)
        for step, gather in self._steps:
            if step.is_taped:
                step.outer = dict(zip(self._known, values, strict=False))
            results = flatten_tree(step.run(gather(values)))[0]
            if len(results) != len(step.formula.roots):
                return None  # A `handle_exception` swallowed the step, and its results with it.
            values += results
        if self._formula is None:
            outputs = [values[at] for at in self._outputs]
        else:
            with LOCK:
                given = (
                    self._with_foreign(self._formula, values)
                    if self._formula.has_foreign
                    else self._arguments(values)
                )
                arrays = evaluate(self._formula, self._job, given, self._training)
            outputs = [array if array.ndim else array[()] for array in arrays]
        return outputs[0] if self._structure is None else unflatten_tree(self._structure, outputs)

    def _with_foreign(self, formula: Formula, values: list[Value]) -> list[Value]:
        run = Run(self._training, dict(zip(self._known, values, strict=True)))
        with assigned(active, run):
            return formula.argument_values(run.bound)


class _Arguments:
    """Gives a formula's arguments: what the body captured, and values picked from a list."""

    def __init__(self, formula: Formula, positions: dict[Node, int]) -> None:
        self._captured = formula.argument_values({}, lazily=True)
        wanted = [(at, leaf) for at, leaf in enumerate(formula.arguments) if leaf.source is None]
        if any(leaf not in positions for _, leaf in wanted):
            raise TracingError("A `@symbolic` function used a layer kept from another trace.")
        self._picks = [(at, positions[leaf]) for at, leaf in wanted]

    def __call__(self, values: Sequence[Value]) -> list[Value]:
        arguments = self._captured.copy()
        for at, position in self._picks:
            arguments[at] = values[position]
        return arguments
