"""Layers made ready to run: their program, and where each of its inputs comes from."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from dlplugins.core.copying import PartOfContext
from dlplugins.core.errors import TracingError
from dlplugins.graph.arrays import on_host
from dlplugins.graph.cell import Cell, Setting, assigned, current, is_tracing
from dlplugins.graph.inspection import Inspector, inspecting
from dlplugins.graph.locking import UNOWNED, Domain
from dlplugins.graph.node import Node
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import Value
from dlplugins.graph.storage import unpacked
from dlplugins.graph.tracing import Tracing
from dlplugins.graph.waiting import holding
from dlplugins.ops.effects import without_traces
from dlplugins.ops.modes import moving
from dlplugins.runtime.families import standing_in
from dlplugins.runtime.job import Job
from dlplugins.runtime.linear_maps import LinearMaps
from dlplugins.runtime.policy import Usage
from dlplugins.runtime.protocols import Evaluator, Values
from dlplugins.runtime.tapping import Tapped


class Mode(NamedTuple):
    """The source of `hp.training`: whichever mode the run is in."""

    switches: tuple[Setting[bool], ...] = ()
    """If there are any, it is inference while all of them are off."""

    def value(self, training: bool) -> np.bool_:
        return np.bool_(training and (not self.switches or any(s.get() for s in self.switches)))


MODE = Mode()
# While a model whose `training` is set builds its layers: that setting.
forced_mode: ContextVar[bool | None] = ContextVar("forced_mode", default=None)


def mode_source(forced: bool | None = None, otherwise: Mode = MODE) -> Mode | np.ndarray:
    forced = forced_mode.get() if forced is None else forced
    return otherwise if forced is None else np.asarray(bool(forced))


class Draw:
    """The source of a random layer's number among those of its run."""


class Stream(PartOfContext):
    """The source of a run's random key. Steps and predictions count their runs apart."""

    def __init__(self, seed: int | None, domain: Domain = UNOWNED) -> None:
        self._runs = {stepping: Cell(0, domain) for stepping in (True, False, None)}
        self.restart(seed)

    def restart(self, seed: int | None) -> None:
        starts = np.random.SeedSequence(seed).generate_state(3, np.uint64) >> np.uint64(2)
        for cell, start in zip(self._runs.values(), starts.tolist(), strict=True):
            cell.write(start)

    def cell(self, stepping: bool | None) -> Cell:
        """None is for the draws of optimizers."""
        return self._runs[stepping]

    def next_prediction(self) -> Value:
        """Takes a key. Compiled code never reads this cell, so others may go on predicting."""
        cell = self._runs[False]

        def take() -> Value:
            key = cell.read()
            if current.get():
                cell.write(key + 1)
            else:
                cell.buffers[0][...] = key + 1
            return key

        return holding(cell.domain.mutex, take)


@cache
def _unseeded_stream() -> Stream:
    with assigned(current, None):
        return Stream(None)


# Stands for the stream of whichever context runs the node.
ANY_STREAM = object.__new__(Stream)

Keys = Mapping[Stream, Value]
_LIVE = (Cell, Mode, Stream)


@dataclass
class Run:
    """What the parts of one step, or of one call of `hp.forward`, share."""

    training: bool
    bound: dict[Node, Value] = field(default_factory=dict)
    """Values for placeholders, and for inputs that the run has taken over."""
    step: object = None
    """The training step that the run belongs to, if any."""
    streams: dict[Stream, None] = field(default_factory=dict)
    """Those that the run has drawn from, and must move on when it ends."""
    observed: dict[Node, Value] = field(default_factory=dict)
    """The statistics of the step's first forward pass, by the node that observed each."""
    draws_at_once: bool = False
    """Whether a draw is a value, as in a plugin's part of a step, and not a layer."""
    linear_maps: tuple[LinearMaps, ...] = ()
    """Lists that each pass fills."""
    is_updating: bool = False
    """Whether a fusible update is under way, which needs no job for its parts."""

    @contextmanager
    def drawing(self, *, at_once: bool) -> Iterator[None]:
        before, self.draws_at_once = self.draws_at_once, at_once
        try:
            yield
        finally:
            self.draws_at_once = before

    def move_streams(self) -> None:
        for stream in self.streams:
            cell = stream.cell(stepping=self.step is not None)
            cell.write(cell.read() + 1)


active: ContextVar[Run | None] = ContextVar("run", default=None)


class Computation:
    def __init__(
        self, roots: Sequence[Node], is_known: Callable[[Node], bool] | None = None
    ) -> None:
        self.roots = roots
        self.program, self.nodes, self.inputs = flatten(roots, (), is_known)
        sources = [leaf.source if type(leaf.source) in _LIVE else None for leaf in self.inputs]
        self.live: tuple[Cell | Mode | Stream | None, ...] = tuple(sources)
        """For each input, its cell, its stream or the mode. None marks one that is an argument."""
        if ANY_STREAM in self.live:
            hp = self.context()
            stream = hp.random.stream if hp else _unseeded_stream()
            self.live = tuple(stream if live is ANY_STREAM else live for live in self.live)
        self.arguments = [x for x, live in zip(self.inputs, self.live, strict=True) if not live]

    def context(self) -> Any:
        """That of the last node that has one."""
        return next((node.hp for node in reversed(self.nodes) if node.hp is not None), None)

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

    def quiet_program(self) -> Program:
        """For running it again, without firing its traces twice."""
        program: Program = without_traces({"program": self.program})["program"]
        return program

    def inspected_by(
        self, hp: Evaluator, taps: Tapped | None = None
    ) -> AbstractContextManager[object]:
        if not hp.inspects or is_tracing():
            return assigned(inspecting, None)
        nodes = [self.nodes[slot] for slot in taps.origins] if taps else self.nodes
        return assigned(inspecting, Inspector(hp, (taps or self).program, nodes))

    @property
    def running_program(self) -> Program:
        """Its own; or, while it is traced for sizes that vary, the same in their variables."""
        pair = standing_in.get()
        return pair[1] if pair and pair[0] == self.program else self.program

    def job(
        self,
        hp: Evaluator,
        purpose: Hashable,
        usage: Usage,
        also: Sequence[Cell] = (),
        may_vary: bool = True,
        is_passing: bool = False,
    ) -> Job:
        """For a body that runs it, and uses those cells too."""
        return hp.executor.job(purpose, self.live + tuple(also), usage, may_vary, is_passing)

    def argument_values(self, bound: dict[Node, Value], lazily: bool = False) -> list[Value]:
        """Numbers new draws in `bound`. If `lazily`, None stands for a placeholder."""
        return [bound[x] if x in bound else _own_value(x, bound, lazily) for x in self.arguments]

    def input_values(
        self, arguments: Values, training: bool, stepping: bool, keys: Keys | None = None
    ) -> list[Value]:
        def read(live: Cell | Mode | Stream) -> Any:
            if isinstance(live, Cell):
                return unpacked(live.read())
            if isinstance(live, Mode):
                return live.value(training)
            return keys[live] if keys else live.cell(stepping).read()

        given = iter(arguments)
        values = [on_host(next(given)) if live is None else read(live) for live in self.live]
        if isinstance(trace := current.get(), Tracing) and trace.writes:
            # What traced code read of a cell stays as it was then, whatever was written since.
            pairs = zip(self.inputs, self.live, values, strict=True)
            return [leaf if trace.reads.get(live) is leaf else x for leaf, live, x in pairs]  # type: ignore[arg-type]
        return values


def _own_value(leaf: Node, bound: dict[Node, Any], lazily: bool) -> Any:
    source = leaf.source
    if source is Draw:
        return bound.setdefault(leaf, len(bound))
    if source is not None or lazily:
        return source
    if is_tracing():
        return leaf
    raise TracingError(
        "This layer depends on an argument of a `@symbolic` function or of a scan's step, "
        "which has no value here. Return the layer from that function instead."
    )
