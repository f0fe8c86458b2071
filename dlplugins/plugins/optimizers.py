"""The base of optimizers: one object for each update, whose pieces run by stage."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from dlplugins.core.errors import CompositionError, TracingError, suggestion
from dlplugins.core.fusible import fusible
from dlplugins.core.merging import is_builtin
from dlplugins.graph.spec import Value
from dlplugins.graph.state import declared_states
from dlplugins.ops.bodies import Body, enclosing_bodies
from dlplugins.plugins.runtime import guard_attribute
from dlplugins.plugins.skipping import gates, start_states

if TYPE_CHECKING:
    from dlplugins.plugins.weights import Weights

STAGES = ("gradient", "direction", "decay", "rate", "step")
_BEFORE = (
    "An optimizer cannot call `super().delta()` within {}. Call it first, and keep the result."
)


def _own_copy(delta: Value) -> Value:
    """So that a plugin which changes its delta in place changes nothing else."""
    return delta.copy() if isinstance(delta, np.ndarray) else delta


class BaseOptimizer:
    """Made anew for each update of a weight."""

    stage: ClassVar[str] = "direction"
    """When this piece runs: one of "gradient", "direction", "decay", "rate" and "step"."""
    hp: "Weights"
    weight: Any
    """Of the merged class, whose `State` no type checker can know."""
    original_delta: Value
    _running: type | None = None

    def __init__(self, weight: Any, original_delta: Value) -> None:
        vars(self).update(weight=weight, original_delta=original_delta)
        skipped = getattr(weight, "skipped_pieces", ())  # A schedule may be asked about a number.
        vars(self).update(_bodies=enclosing_bodies.get(), skipped_pieces=skipped)

    @fusible
    def delta(self) -> Value:
        """What is subtracted from the weight. Each plugin refines `super().delta()`."""
        return _own_copy(self.original_delta)

    def stage_input(self) -> Value:
        """In `delta`: the delta as the earlier stages left it.

        Unlike `super().delta()`, it does not run the pieces of this stage that are listed earlier.
        """
        if self._running is None:
            raise CompositionError("`stage_input()` is for an optimizer's `delta` to call.")
        refining = (piece for piece in reversed(type(self).__mro__) if "delta" in vars(piece))
        first = next(piece for piece in refining if _rank(piece) == _rank(self._running))
        found: Value = super(first, self).delta()  # type: ignore[arg-type]
        return found

    @staticmethod
    def _arrange(pieces: Sequence[type]) -> list[type]:
        """Later stages wrap earlier ones, whatever order their plugins were listed in."""
        arranged: list[type] = []
        for piece in pieces:
            if declared_states(piece):
                raise CompositionError(
                    f"{piece.__qualname__} declares State, but an optimizer is made anew for each "
                    "update. Declare it in the plugin's `class Weight`."
                )
        pieces = sorted(pieces, key=_rank, reverse=True)
        for piece in pieces:
            runs_once = "delta" in vars(piece) and not is_builtin(piece)
            arranged += [*gates(piece, pieces), *([_once(piece)] if runs_once else []), piece]
        return arranged

    def __setattr__(self, name: str, value: object) -> None:
        guard_attribute(self, name, "self")
        super().__setattr__(name, value)


def _rank(piece: type) -> int:
    if is_builtin(piece):
        return -1
    stage = getattr(piece, "stage", BaseOptimizer.stage)
    if stage not in STAGES:
        raise CompositionError(
            f"{piece.__qualname__} has the stage {stage!r}.{suggestion(str(stage), STAGES)} "
            f"The stages are {', '.join(STAGES)}."
        )
    return STAGES.index(stage)


def _is_in_scope(made: Sequence[Body], here: Sequence[Body]) -> bool:
    """Whether what was computed within the bodies `made` can be used `here`, or is another side's."""
    for own, other in zip_longest(made, here[: len(made)]):
        if own is not other:
            if other is None or other.construct is not own.construct:
                raise TracingError(_BEFORE.format("a branch, and then again"))
            return False
    return True


def _once(piece: type) -> type:
    """A class to put just outside `piece`, so that asking twice advances its state once."""

    class Once:
        weight: object
        _bodies: tuple[Body, ...]
        _running: type | None

        @fusible
        def delta(self) -> Value:
            results, here = vars(self).setdefault("_results", {}), enclosing_bodies.get()
            if piece not in results or not _is_in_scope(results[piece][0], here):
                if any(body.side is None for body in here[len(self._bodies) :]):
                    raise TracingError(_BEFORE.format("a scan"))
                start_states(self.weight, piece)
                outer, vars(self)["_running"] = self._running, piece
                try:
                    result = super().delta()  # type: ignore[misc]
                finally:
                    vars(self)["_running"] = outer
                if result is None:
                    raise CompositionError(
                        f"{piece.__qualname__}.delta returned None, not a delta."
                    )
                results[piece] = here, result
            return _own_copy(results[piece][1])

    return Once
