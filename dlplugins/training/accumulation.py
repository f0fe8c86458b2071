"""Gradient accumulation: a window of batches makes the update that one large batch would."""

import secrets
import weakref
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np

from dlplugins.core.copying import Memo
from dlplugins.core.errors import NonFiniteError, UnsupportedError
from dlplugins.core.hyperparameters import Count
from dlplugins.core.merging import is_builtin
from dlplugins.core.trees import unflatten_tree
from dlplugins.graph.cell import atomically, refuse_if_traced
from dlplugins.graph.locking import exclusively
from dlplugins.graph.node import Node
from dlplugins.graph.op import Op
from dlplugins.graph.spec import Operand, Value
from dlplugins.graph.state import State
from dlplugins.ops.checks import require
from dlplugins.plugins.differentiable import Layer
from dlplugins.plugins.weights import Weights
from dlplugins.runtime.computation import Run
from dlplugins.runtime.evaluation import values_within
from dlplugins.runtime.executor import Executor
from dlplugins.runtime.planning import UpdatePlan
from dlplugins.runtime.protocols import Deltas
from dlplugins.runtime.step import Step
from dlplugins.runtime.updates import update_context, update_outside_a_step
from dlplugins.training.evidence import Memories
from dlplugins.training.noting import note_numbers
from dlplugins.training.terms import Kind, Reduction, Terms
from dlplugins.training.windows import PLAIN, Merged, Part, Window, slot_code

_MOST_SLOTS = 8
_PARTS = "a window's batches"
_OR_PLAIN = ", or set `accumulation_exact=False` for the plain mean of the batches' gradients"


class GradientAccumulation(Weights):
    """Makes one update for each window of `accumulation_steps` batches, as one large batch would.

    Every other plugin sees only that update, wherever it is listed. `hp.step` counts batches, and
    `hp.update_step` updates. `fit` ends a short window with each epoch; in your own loop, call
    `hp.finish_window()`.
    """

    accumulation_steps: Count
    accumulation_exact: bool = True
    """Whether batches are weighed by how the loss is reduced. If not, each counts equally."""

    steps_without_update = State(0)

    class Weight(Weights.Weight):
        hp: "GradientAccumulation"
        accumulations = State(0)
        """How many batches its window has had, or 0 if it is in none."""
        window = State(0)
        window_tally = State(np.zeros((1, 3)))
        """For each slot: its code, the size of what it holds, and from how many batches."""
        accumulated = State()
        accumulated_more = State(lambda weight: np.zeros((0, *weight.shape), weight.dtype))

        def _join_context(self) -> None:
            super()._join_context()
            self.hp.members_cache[id(self)] = weakref.ref(self)
            self.hp.resting_cache.pop(id(self), None)

        def restart(self) -> None:
            super().restart()
            self.accumulations = self.window = 0

        def __deepcopy__(self, memo: Memo) -> Self:
            twin = super().__deepcopy__(memo)
            if twin.hp is self.hp and "window" in vars(twin) and twin.window:
                twin.window = memo.setdefault(("window", twin.window), secrets.randbits(62))
                self.hp.resting_cache[id(twin)] = id(self)
            return twin

    @property
    def update_step(self) -> Any:
        return self.step - self.steps_without_update

    def finish_window(self) -> None:
        refuse_if_traced("call `hp.finish_window`")

        def update() -> None:
            _update(self, Merged([window], []))
            self.steps_without_update -= 1

        for window in exclusively([self.executor.domain], self._open_windows):
            if all(id(weight) in self.resting_cache for weight in window.weights):
                continue
            try:
                update_outside_a_step([self], update)
            except NonFiniteError as error:
                _drop([window], error)
                raise

    def apply(self, op: Op, *operands: object, **params: object) -> Layer:
        layer = super().apply(op, *operands, **params)
        note_numbers(layer, operands)
        return layer

    def _new_executor(self) -> Executor:
        executor = super()._new_executor()
        executor.planner = self._plan_update
        return executor

    def _plan_update(self, step: Step | None, weights: Sequence[Any]) -> UpdatePlan | None:
        own, resting = set(weights), self.resting_cache
        for woken in resting.keys() & map(id, own) if resting else ():
            resting[resting.pop(woken)] = 0
        windows = [each for each in self._open_windows() if not own.isdisjoint(each.weights)]
        return _Plan(self, step, windows) if windows or self.accumulation_steps > 1 else None

    @cached_property
    def members_cache(self) -> dict[int, "weakref.ref[Any]"]:
        """With no callbacks, in which Python would drop a Ctrl-C."""
        return {}

    @cached_property
    def resting_cache(self) -> dict[int, int]:
        """A copy's window waits until the copy is trained, and then its original's waits instead."""
        return {}

    @cached_property
    def evidence_cache(self) -> Memories:
        return Memories()

    def _open_windows(self) -> list[Window]:
        members: dict[int, list[Any]] = {}
        for key, reference in list(self.members_cache.items()):
            weight = reference()
            if weight is None or weight.hp is not self:
                del self.members_cache[key]
            elif "window" in vars(weight) and (number := vars(weight)["window"].read()):
                members.setdefault(number, []).append(weight)
        return [Window.of(weights) for weights in members.values()]


class _Plan(UpdatePlan):
    """What one batch does with its window: which it joins, and whether it is the last."""

    def __init__(self, hp: GradientAccumulation, step: Step | None, windows: list[Window]) -> None:
        self._hp, self._step, self._windows = hp, step, windows
        self.updates = sum(each.batches for each in windows) + 1 >= hp.accumulation_steps
        self.waiting = [weight for window in windows for weight in window.weights]
        is_plain = any(PLAIN in each.codes for each in windows) or not hp.accumulation_exact
        self._terms = None if is_plain or step is None else _terms_of(hp, step, bool(windows))
        self._codes = _codes_of(tuple(self._terms.found)) if self._terms else {None: PLAIN}

    @property
    def key(self) -> Hashable:
        windows = [(each.codes, *[w.source for w in each.weights]) for each in self._windows]
        return self.updates, *windows, *self._codes.values(), self._terms and self._terms.key

    def losses(self) -> list[Any] | None:
        terms, step = self._terms, self._step
        if terms is None or step is None or len(terms.found) == 1:
            return None

        def only(kept: Reduction) -> list[Value]:
            return terms.changed(lambda term, own: term if own == kept else np.zeros_like(term))

        return [unflatten_tree(step.structure, only(reduction)) for reduction in terms.found]

    def receive(self, by_loss: Sequence[Deltas], run: Run) -> None:
        hp, parts = self._hp, []
        if len(by_loss) != len(self._codes):
            raise UnsupportedError("Contexts in one step must have the same `accumulation_exact`.")

        def value_of(node: Node) -> Value:
            return values_within([node], run)[0]

        if terms := self._terms:
            terms.check(value_of, _PARTS, _OR_PLAIN)
            for is_whole in terms.joined(value_of):
                require(is_whole, _too_many_terms)
        for (reduction, code), deltas in zip(self._codes.items(), by_loss, strict=True):
            size: Operand = 1.0
            if terms and reduction and reduction.kind in (Kind.MEAN, Kind.RATIO):
                size = hp.size_over_ranks(terms.size(reduction, value_of))
            parts.append(Part(code, size, deltas))
        merged = Merged(self._windows, parts)
        if self.updates:
            _update(hp, merged)
        else:
            merged.store(hp.step + 1)
            hp.steps_without_update += 1

    def fail(self, error: NonFiniteError) -> None:
        if self.updates:
            _drop(self._windows, error)


@lru_cache(maxsize=256)
def _codes_of(reductions: tuple[Reduction, ...]) -> dict[Reduction | None, int]:
    kinds = [each.kind for each in reductions]
    return {x: slot_code(x.kind, kinds[:at].count(x.kind)) for at, x in enumerate(reductions)}


def _terms_of(hp: GradientAccumulation, step: Step, is_open: bool) -> Terms:
    memory = hp.evidence_cache.of(step.weights)
    terms: Terms | None = step.notes.get("terms")
    if terms is None:
        terms = Terms(step.roots, step.computation, memory.history, getattr(hp, "ranks", 1))
        terms.require_exact(_PARTS, _OR_PLAIN)
        if len(terms.found) > 1 and len(terms.found) > _room(step) and not terms.join():
            raise _too_many_terms()
        step.notes["terms"] = terms
    if is_open:
        terms.require_consistent(memory.claims, _OR_PLAIN)
    memory.claims = terms.claims
    return terms


def _room(step: Step) -> int:
    owners = [owner for owner in type(step.leader()).__mro__ if "deltas" in vars(owner)]
    return _MOST_SLOTS if all(map(is_builtin, owners)) else 1


def _too_many_terms() -> UnsupportedError:
    return UnsupportedError(
        f"The loss has more terms that a window must weigh apart than the {_MOST_SLOTS} it has room "
        f"for, or the one under a plugin that overrides `deltas`. Join them{_OR_PLAIN}."
    )


def _update(hp: Any, merged: Merged) -> None:
    deltas = merged.deltas()
    merged.close()
    update_context(hp, {weight: delta for weight, delta in deltas.items() if weight.trainable})


def _drop(windows: Iterable[Window], error: NonFiniteError) -> None:
    """A large batch whose update failed would be skipped. Kept, a window might fail for ever."""
    if windows := list(windows):
        atomically(Merged(windows, []).close)
        error.add_note("The window's earlier batches were dropped with this one.")
