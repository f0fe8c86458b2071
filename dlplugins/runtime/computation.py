"""Layers made ready to run: their program, and where each of its inputs comes from."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from dlplugins.core.copying import PartOfContext
from dlplugins.core.errors import DTypeError, ShapeError, TracingError
from dlplugins.graph.arrays import on_host, snapshot
from dlplugins.graph.cell import Cell, Setting, assigned, current, is_tracing
from dlplugins.graph.inspection import Inspector, inspecting
from dlplugins.graph.node import Node
from dlplugins.graph.program import Program, flatten, operation_count
from dlplugins.graph.spec import Spec, Value
from dlplugins.ops.effects import without_traces
from dlplugins.ops.modes import moving
from dlplugins.runtime.executor import Executor, Job


class Mode(NamedTuple):
    """The source of `hp.training`: whichever mode the run is in."""

    switches: tuple[Setting[bool], ...] = ()
    """If there are any, it is inference while all of them are off."""

    def value(self, training: bool) -> np.bool_:
        return np.bool_(training and (not self.switches or any(s.get() for s in self.switches)))


MODE = Mode()
# While a model whose `training` is set builds its layers: that setting.
forced_mode: ContextVar[bool | None] = ContextVar("forced_mode", default=None)


def mode_source(forced: bool | None = None, otherwise: Mode = MODE) -> object:
    forced = forced_mode.get() if forced is None else forced
    return otherwise if forced is None else np.asarray(bool(forced))


class Draw:
    """The source of a random layer's number among those of its run."""


class Stream(PartOfContext):
    """The source of a run's random key. Steps and predictions count their runs apart."""

    def __init__(self, seed: int | None) -> None:
        self._runs = {stepping: Cell(0) for stepping in (True, False, None)}
        self.restart(seed)

    def restart(self, seed: int | None) -> None:
        starts = np.random.SeedSequence(seed).generate_state(3, np.uint64) >> np.uint64(2)
        for cell, start in zip(self._runs.values(), starts.tolist(), strict=True):
            cell.write(start)

    def cell(self, stepping: bool | None) -> Cell:
        """None is for the draws of optimizers."""
        return self._runs[stepping]


@cache
def _unseeded_stream() -> Stream:
    with assigned(current, None):
        return Stream(None)


# Stands for the stream of whichever context runs the node.
ANY_STREAM = object.__new__(Stream)


class Foreign(NamedTuple):
    """The source of a layer that stands for something with its own `DeepLearning` instance."""

    hp: Any
    differentiable: Any


_LIVE = (Cell, Mode, Stream)


@dataclass
class Run:
    """What the layers and tapes of one evaluation share."""

    training: bool
    bound: dict[Node, Value] = field(default_factory=dict)
    """Values for placeholders, and for inputs that the run has taken over."""
    step: Any = None
    """The training step that the run belongs to, if any."""
    reached: dict[Any, None] = field(default_factory=dict)
    """The weights that tapes have read."""
    collected: dict[Any, Value] | None = None
    """While tapes run backward, each weight's delta so far."""
    streams: dict[Stream, None] = field(default_factory=dict)
    """Those that the run has drawn from, and must move on when it ends."""
    observed: dict[Node, Value] = field(default_factory=dict)
    """The statistics of the step's first forward pass, by the node that observed each."""
    has_deltas: bool = False
    """Whether the step has come to its update, where a draw is made on the spot."""
    is_updating: bool = False
    """Whether a fusible update is under way, which needs no job for its parts."""

    def move_streams(self) -> None:
        advance(self.streams, stepping=self.step is not None)


def advance(streams: Iterable[Stream], stepping: bool) -> None:
    for cell in (stream.cell(stepping) for stream in streams):
        cell.write(cell.read() + 1)


active: ContextVar[Run | None] = ContextVar("run", default=None)


class Computation:
    def __init__(
        self, roots: Sequence[Node], is_known: Callable[[Node], bool] | None = None
    ) -> None:
        self.roots = roots
        self.program, self.nodes, self.inputs = flatten(roots, (), is_known)
        self.live: tuple[Any, ...] = tuple(
            [leaf.source if type(leaf.source) in _LIVE else None for leaf in self.inputs]
        )
        """For each input, its cell, its stream or the mode. None marks one that is an argument."""
        if ANY_STREAM in self.live:
            contexts = (node.hp for node in reversed(self.nodes) if node.hp is not None)
            hp: Any = next(contexts, None)
            stream = hp.random.stream if hp else _unseeded_stream()
            self.live = tuple(stream if live is ANY_STREAM else live for live in self.live)
        self.arguments = [
            leaf for leaf, live in zip(self.inputs, self.live, strict=True) if not live
        ]
        self.has_foreign = Foreign in [type(leaf.source) for leaf in self.arguments]

    @cached_property
    def observations(self) -> list[tuple[Node, int]]:
        """Each node that moves a running statistic, and the slot of what it observes."""
        pairs = zip(self.nodes, self.program.instructions, strict=True)
        return [(node, slots[2]) for node, (op, slots, _, _) in pairs if op is moving]

    @property
    def has_mode(self) -> bool:
        return Mode in map(type, self.live)

    @cached_property
    def streams(self) -> dict[Stream, None]:
        return {live: None for live in self.live if type(live) is Stream}

    @cached_property
    def _size(self) -> tuple[int, int]:
        shapes = [spec[0] for _, _, _, spec in self.program.instructions if type(spec) is Spec]
        return operation_count(self.program), sum(map(math.prod, shapes))

    def quiet_program(self) -> Program:
        """For running it again, without firing its traces twice."""
        program: Program = without_traces({"program": self.program})["program"]
        return program

    def inspected_by(self, hp: Any) -> AbstractContextManager[object]:
        wanted = hp.inspects and not is_tracing()
        return assigned(inspecting, Inspector(hp, self.program, self.nodes) if wanted else None)

    def job(self, tiers: Executor, purpose: Hashable, extra_operations: int = 0) -> Job:
        def size() -> tuple[int, int]:
            return self._size[0] + extra_operations, self._size[1]

        return tiers.job(
            (self.program, purpose),
            self.live,
            len(self.program) + extra_operations,
            size,
            self.program,
        )

    def argument_values(self, bound: dict[Node, Value], lazily: bool = False) -> list[Value]:
        """Numbers new draws in `bound`. If `lazily`, None stands for a placeholder or an instance."""
        return [
            bound[leaf] if leaf in bound else _own_value(leaf, bound, lazily)
            for leaf in self.arguments
        ]

    def input_values(
        self, arguments: Sequence[Value], training: bool, stepping: bool
    ) -> list[Value]:
        def read(live: Any) -> Value:
            if type(live) is Mode:
                return live.value(training)
            return (live if type(live) is Cell else live.cell(stepping)).read()

        given = iter(arguments)
        return [on_host(next(given)) if live is None else read(live) for live in self.live]


def _own_value(leaf: Node, bound: dict[Node, Value], lazily: bool) -> Value:
    source = leaf.source
    if source is Draw:
        return bound.setdefault(leaf, len(bound))
    if lazily and (source is None or type(source) is Foreign):
        return None
    if type(source) is Foreign:
        return foreign_data(leaf, source.hp.forward(source.differentiable).data)
    if source is not None:
        return source
    if is_tracing():
        return leaf
    raise TracingError(
        "This layer depends on an argument of a `@symbolic` function or of a scan's step, "
        "which has no value here. Return the layer from that function instead."
    )


def foreign_data(leaf: Node, data: object) -> Value:
    """What an instance's `forward` gave, as the layer that stands for it promised."""
    array = np.asarray(snapshot(data))
    name = type(leaf.source.differentiable).__name__
    if array.shape != leaf.shape:
        raise ShapeError(
            f"A {name} gave data of shape {array.shape}, but its layer is {leaf.spec}."
        )
    if not np.can_cast(array.dtype, leaf.dtype, "same_kind"):
        raise DTypeError(f"A {name} gave {array.dtype} data, but its layer is {leaf.spec}.")
    return array.astype(leaf.dtype, copy=False)
