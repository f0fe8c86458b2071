"""The compiled function: it finds the trace for a call, and notices when that has gone stale."""

import inspect
import reprlib
import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from dlplugins.core.annotations import signature_of
from dlplugins.core.caches import RecentlyUsed
from dlplugins.core.errors import ArgumentError, suggestion
from dlplugins.core.trees import flatten_tree, unflatten_tree
from dlplugins.graph.arrays import input_snapshot, is_array, is_on_gpu
from dlplugins.graph.cell import current, is_tracing
from dlplugins.graph.columns import Columns, require_same_order
from dlplugins.graph.guards.conditions import Guards
from dlplugins.graph.guards.observing import observe
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_value
from dlplugins.graph.spec import Value, spec_of
from dlplugins.graph.waiting import holding
from dlplugins.ops.bodies import is_data
from dlplugins.runtime.explaining import describe_compilations
from dlplugins.runtime.policy import EAGER_COMPILATIONS
from dlplugins.symbolic.recording import Body, Recording, Variables
from dlplugins.symbolic.replay import Replay

_MOST_SIGNATURES = 1024
_KEPT_AT_ONCE = 256
"""After this many traces, one is kept only for a signature that has come before."""
_REASONS_KEPT = 20
_LAYOUT = attrgetter("__class__", "shape", "dtype")
# Until a call is one native run, this is how often to look whether it has become one.
_RUNS_BETWEEN_LOOKS = 64
_STALE = object()


class _Variant(NamedTuple):
    replay: Replay
    counters: list[tuple[object, str, float]]
    """The models' attributes that the body counts its calls in, and what it adds to each."""
    is_guarded: bool = True

    def holds(self) -> bool:
        return self.replay.assumptions.hold()

    def direct(self, has_gpu_arrays: bool) -> Callable[[Sequence[Value]], object]:
        """A call with as little Python as there can be. It gives `_STALE` if it cannot serve."""
        replay, guards = self.replay, Guards().extend(self.replay.assumptions.guards)
        shortcut = replay.shortcut(guards)
        if self.counters or (has_gpu_arrays and not (shortcut and shortcut.takes_gpu_arrays)):
            return lambda given: _STALE
        if shortcut is None:
            runs = iter(range(_RUNS_BETWEEN_LOOKS, 0, -1))
            return lambda given: replay.run(given) if next(runs, 0) and self.holds() else _STALE
        (run, gather, finish, _), hold = shortcut, guards.hold

        def call(arguments: Sequence[Value]) -> object:
            arrays = run(gather(arguments) if gather else arguments) if hold() else None
            return _STALE if arrays is None else finish(arrays)

        return call


@dataclass(frozen=True)
class _Same:
    """An argument that is not data. The body runs again for each different one."""

    key: Hashable
    value: object = field(compare=False)

    def __repr__(self) -> str:
        return reprlib.repr(self.value)


def _same(value: object) -> _Same:
    by_value = isinstance(value, bool | str | bytes | np.dtype | range)
    return _Same((type(value), value if by_value else id(value)), value)


def _is_input(leaf: object) -> bool:
    if isinstance(leaf, Node | bool | type):
        return False
    return isinstance(leaf, int | float | list) or is_array(leaf)


def _layout(argument: object) -> object:
    if type(argument) is float or (type(argument) is int and argument.bit_length() < 64):
        return type(argument)
    return _LAYOUT(argument)


def _flat_layout(arguments: Sequence[object]) -> tuple[Sequence[object], tuple[object, ...] | None]:
    """The leaves and their layout, where the arguments are not all arrays."""
    with suppress(AttributeError):
        return arguments, tuple(map(_layout, arguments))
    with suppress(AttributeError):
        leaves, structure = flatten_tree(arguments, is_data)
        return leaves, (structure, *map(_layout, leaves))
    return arguments, None


class CompiledFunction:
    """Takes arrays and gives arrays. The body runs once for each signature."""

    def __init__(
        self,
        function: Callable[..., object],
        fixed: Mapping[str, object],
        training: bool | None,
        at_once: bool = True,
    ) -> None:
        self._eager_traces = EAGER_COMPILATIONS if at_once else 0
        self.__wrapped__, self._fixed, self._training = function, fixed, training
        self._variables: Variables = {}
        self._reasons: deque[str] = deque(maxlen=_REASONS_KEPT)
        self._traces = 0
        self._columns: Columns = {}
        whole = self._whole = signature_of(function)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in whole.parameters.values())
        for name in fixed:
            if name not in whole.parameters and not takes_any:
                hint = suggestion(name, whole.parameters)
                raise ArgumentError(f"There is no argument `{name}` to fix.{hint}")
        free = [each for name, each in whole.parameters.items() if name not in fixed]
        self.__signature__ = whole.replace(parameters=free)
        self.reset()

    def reset(self) -> None:
        """Forgets every trace, so that the body reads everything anew. Shared variables stay."""
        self._variants: RecentlyUsed[list[_Variant]] = RecentlyUsed(_MOST_SIGNATURES)
        self._direct: dict[Hashable, Callable[[Sequence[Value]], object]] = {}
        self._tracing = threading.RLock()
        self._met: set[int] = set()

    def __getstate__(self) -> dict[str, object]:
        """Traces are of the original's weights, so a copy makes its own."""
        return (
            vars(self)
            | dict.fromkeys(["_variants", "_direct", "_tracing", "_met"])
            | {"_traces": 0}
        )

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.reset()

    def explain(self) -> str:
        """Why the body has run, each time that it did, and how much code serves its traces."""
        heading = f"The body has run {self._traces} time{'s' * (self._traces != 1)}."
        slots = holding(self._tracing, self._variants.values)
        runs = [run for slot in slots for variant in slot for run in variant.replay.runs]
        return "\n".join([heading, *self._reasons, describe_compilations(runs)])

    def __call__(self, *arguments: Any, **keywords: object) -> Any:
        layout: tuple[object, ...] | None = None
        flat: Sequence[Any] = arguments
        if not keywords and current.get() is None:
            try:
                layout = tuple(map(_LAYOUT, arguments))
            except AttributeError:
                flat, layout = _flat_layout(arguments)
            try:
                direct = self._direct.get(layout)
            except TypeError:
                layout = direct = None
            if direct is not None and (result := direct(flat)) is not _STALE:
                return result
        given = dict(self.__signature__.bind(*arguments, **keywords).arguments)
        if is_tracing():
            return self._call_body(given)
        variant, values = holding(self._tracing, self._prepare, given)
        result = variant.replay.run(values)
        # Arguments that were used just as they came can skip all of that next time.
        is_whole = variant.is_guarded and layout is not None and len(values) == len(flat)
        if is_whole and all(map(_is_as_given, values, flat)):
            if len(self._direct) >= _MOST_SIGNATURES:
                self._direct.clear()
            direct = variant.direct(any(map(is_on_gpu, flat)))
            if variant.holds():  # Asked last, so that no change falls before the guards are made.
                self._direct[layout] = direct
        return result

    def _call_body(self, given: Mapping[str, object]) -> object:
        named = {name: x for name, x in self._fixed.items() if name in self._whole.parameters}
        call = self._whole.bind_partial()
        call.arguments.update({**given, **named})
        extra = {name: value for name, value in self._fixed.items() if name not in named}
        return self.__wrapped__(*call.args, **call.kwargs, **extra)

    def _prepare(self, given: dict[str, object]) -> tuple[_Variant, list[Value]]:
        leaves, structure = flatten_tree(given, is_data)
        for at, leaf in enumerate(leaves):
            require_same_order(leaf, str(at), self._columns)
        inputs = filter(_is_input, leaves)
        values = [input_snapshot(x) if is_on_gpu(x) else as_value(x) for x in inputs]
        specs = iter(map(spec_of, values))
        pattern = tuple(next(specs) if _is_input(leaf) else _same(leaf) for leaf in leaves)
        is_passing = self._is_passing((structure, pattern))
        slot = [] if is_passing else self._variants.get((structure, pattern), list)
        if slot and slot[0].holds():
            for owner, name, amount in slot[0].counters:
                setattr(owner, name, getattr(owner, name) + amount)
            return slot[0], values

        def body(*placeholders: Node) -> object:
            inputs = iter(placeholders)
            filled = [each.value if isinstance(each, _Same) else next(inputs) for each in pattern]
            return self._call_body(unflatten_tree(structure, filled))

        if slot:
            reason = ", ".join(slot[0].replay.assumptions.changes()) + " changed"
        else:
            reason = f"a new signature, ({', '.join(map(str, pattern))})"
        static = [each.value for each in pattern if isinstance(each, _Same)]
        slot[:] = [
            self._run_once(body, values) if is_passing else self._trace(body, values, static)
        ]
        self._reasons.append(f"  {self._traces}: {reason}")
        return slot[0], values

    def _is_passing(self, signature: Hashable) -> bool:
        """Learning a trace's guards takes several times as long as running the body."""
        if len(self._met) > 16 * _MOST_SIGNATURES:
            self._met.clear()
        is_new = hash(signature) not in self._met
        self._met.add(hash(signature))
        return is_new and self._traces >= _KEPT_AT_ONCE

    def _run_once(self, body: Body, values: list[Value]) -> _Variant:
        recording = Recording(values, self._variables, bool(self._training))
        returned = recording.run(body)
        self._traces += 1
        return _Variant(Replay(recording, returned, self._training, False), [], is_guarded=False)

    def _trace(self, body: Body, values: list[Value], static: list[object]) -> _Variant:
        recording = Recording(values, self._variables, bool(self._training))
        given = [inspect.unwrap(self.__wrapped__), *self._fixed.values(), *static]
        observed = observe(lambda: recording.run(body), given, watches_models=True)
        # If the body changed something that it read, these fail at once, and it runs at each call.
        recording.assumptions.guards.extend(observed.guards)
        self._traces += 1
        is_hot = self._traces <= self._eager_traces
        counters = [
            (owner, name, getattr(owner, name) - start)
            for owner, name, start in observed.increments
            if getattr(owner, name) != start
        ]
        return _Variant(Replay(recording, observed.result, self._training, is_hot), counters)


def _is_as_given(value: Value, argument: object) -> bool:
    is_same_number = isinstance(argument, np.number) and value.dtype == argument.dtype
    return value is argument or is_same_number or is_on_gpu(argument)
