"""How a plugin spreads one update over several steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from dlplugins.core.errors import NonFiniteError
from dlplugins.runtime.computation import Run
from dlplugins.runtime.protocols import Deltas, Trainable

if TYPE_CHECKING:
    from dlplugins.runtime.step import Step


class UpdatePlan(ABC):
    """What a context does with one step's deltas, if that is not simply to update by them."""

    updates: bool
    """Whether this step ends in an update."""
    waiting: Sequence[Trainable]
    """The weights that such an update includes, whether or not the step's loss does."""

    @property
    @abstractmethod
    def key(self) -> Hashable:
        """Plans with equal ones compile alike."""

    @abstractmethod
    def losses(self) -> Sequence[object] | None:
        """Parts that add up to the loss, if it needs the deltas of each apart."""

    @abstractmethod
    def receive(self, by_loss: Sequence[Deltas], run: Run) -> None:
        """Takes the deltas in the place of `hp.update`."""

    @abstractmethod
    def fail(self, error: NonFiniteError) -> None:
        """Hears that the step was undone, though its own deltas were finite."""


Planner = Callable[["Step | None", Sequence[Trainable]], UpdatePlan | None]
"""Takes a step, unless the deltas come from outside any, and the context's own weights in it."""
