"""What the runtime needs of a context and of a weight. The built-in plugins provide it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from dlplugins.core.hooks import Hooks
from dlplugins.graph.cell import Cell
from dlplugins.graph.inspection import Inspected
from dlplugins.graph.node import Node
from dlplugins.graph.spec import Value

if TYPE_CHECKING:
    from dlplugins.runtime.executor import Executor

Values = Sequence[Value]


class Evaluator(Protocol):
    """A context that can predict."""

    @property
    def executor(self) -> "Executor": ...
    @property
    def inspects(self) -> bool: ...
    def inspect_value(self, operation: Inspected, operands: Values, value: Value) -> None: ...
    def inspect_delta(self, operation: Inspected, delta: Value) -> None: ...


class Updater(Evaluator, Protocol):
    """A context that can train."""

    step: Any
    hyperparameters: ClassVar[dict[str, Any]]

    @property
    def hooks(self) -> Hooks: ...
    def deltas(self, loss: object, weights: Sequence["Trainable"]) -> tuple[Any, "Deltas"]: ...
    def update(self, deltas: "Deltas") -> None: ...


class Trainable(Node):
    """A leaf that a step updates."""

    hp: Updater
    source: Cell
    optimizer_name: ClassVar[str] = "Optimizer"
    """The nested class of its context that optimizes it."""

    if TYPE_CHECKING:

        @property
        def name(self) -> str: ...
        @property
        def trainable(self) -> bool: ...
        @property
        def group_settings(self) -> Mapping[str, object]: ...

        def backward(self, delta: Value) -> None: ...


Deltas = Mapping[Trainable, Value]
