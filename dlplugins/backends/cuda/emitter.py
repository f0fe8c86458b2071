"""Writes one task of a nest, as each thread of a block sees it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dlplugins.backends.cuda.mapping import Group, Nest, vector_width
from dlplugins.backends.cuda.scatters import emit_scatter
from dlplugins.backends.cuda.target import WARP
from dlplugins.backends.cuda.threads import Index, barrier, counting, from_other_lane, located
from dlplugins.backends.llvm.codegen import Known, Position
from dlplugins.backends.llvm.functions import combination
from dlplugins.backends.llvm.memory import read, write
from dlplugins.backends.llvm.vectors import Variable, Vector
from dlplugins.compiler.loop_ir import STATUS, Access, Accumulator, Expr, accesses
from dlplugins.compiler.loop_transforms import even_size
from dlplugins.graph.spec import INT64

_MOST_SUMMED_INLINE = 16

# For each load that is made as a vector, the lane that is wanted.
Lanes = dict[Access, int]


class _Run(NamedTuple):
    """Some turns along a reduced axis, each of `stride` positions."""

    axis: int
    turns: int
    stride: int


class _Cell(NamedTuple):
    """A position in a thread's tile, along one group: a lane of the vector at `start`."""

    start: Index
    lane: int


def _cells_along(group: Group, thread: Index) -> list[_Cell]:
    width = vector_width(group.vector_load) if group.vector_load else 1
    starts = (thread.plus(run * group.threads).times(width) for run in range(group.tile // width))
    return [_Cell(start, lane) for start in starts for lane in range(width)]


class Emitter:
    """Writes a task. `start` points at the stage's first position, and `exchange` at shared memory."""

    def __init__(self, nest: Nest, start: Position, thread: Index, exchange: str) -> None:
        self.nest, self.stage, self.code = nest, nest.stage, start.code
        self.start, self.thread, self.exchange = start, thread, exchange

    def emit(self, task: Index) -> None:
        groups = self.nest.groups
        tasks = task.digits([group.tasks for group in groups])
        corners = [each.times(group.span) for each, group in zip(tasks, groups, strict=True)]
        if self.stage.scatters:
            emit_scatter(self.nest, self.start, self.thread, corners[0])
        elif self.stage.body is None:
            self._map(groups[0], corners[0])
        else:
            self._reduce(corners, self.stage.body)

    def _at(self, indices: Sequence[Index], position: Position | None = None) -> Position:
        """The position at an index in each group. One outside its group is clamped, to load safely."""
        position = position or self.start
        for group, index in zip(self.nest.groups, indices, strict=True):
            position = located(position, self.stage.extents, group.axes, index.clamped(group.size))
        return position

    def _are_inside(self, indices: Sequence[Index]) -> list[str]:
        pairs = zip(self.nest.groups, indices, strict=True)
        return [index.is_under(group.size) for group, index in pairs]

    def _load_ahead(self, position: Position) -> None:
        """No load may pass a store, so each that came after one would wait for memory anew."""
        written = {store.target.buffer for store in self.stage.stores}
        for value in self.stage.values:
            for load in accesses(value):
                if written.isdisjoint(each.buffer for each in accesses(load)):
                    position.value(load, {})

    def _store(self, position: Position, known: Known) -> None:
        self._load_ahead(position)
        failed = position.store(self.stage.stores, known, {})
        if failed is not None:
            status = next(each for each in self.stage.in_memory if each.buffer is STATUS)
            with self.code.when(failed.lane(0)):
                write(Vector.constant(self.code, 1, INT64), self.start.pointers[status])

    def _map(self, group: Group, corner: Index) -> None:
        with self.code.when(self.thread.is_under(group.threads)):
            first = corner.plus(self.thread.known_under(group.threads))
            indices = [first.plus(run * group.threads) for run in range(group.tile)]
            positions = [self._at([index]) for index in indices]
            for position in positions:
                self._load_ahead(position)
            for index, position in zip(indices, positions, strict=True):
                with self.code.when(index.is_under(group.size)):
                    self._store(position, {})

    def _reduce(self, corners: list[Index], body: Expr) -> None:
        nest, code, groups = self.nest, self.code, self.nest.groups
        whole_warps = -(-nest.threads // WARP) * WARP
        with code.when(self.thread.is_under(whole_warps)):
            thread = self.thread.known_under(whole_warps)
            radices = [nest.slices, *(group.threads for group in groups), nest.lanes]
            part, *own, lane = thread.digits(radices)
            tile = list(itertools.product(*map(_cells_along, groups, own)))
            loaded = self.start.only(accesses(body))
            starts = [list(map(Index.plus, corners, (c.start for c in cell))) for cell in tile]
            lanes = [
                {g.vector_load: c.lane for g, c in zip(groups, cell, strict=True) if g.vector_load}
                for cell in tile
            ]
            positions = [self._at(each, loaded) for each in starts]
            totals = self._totals(positions, lanes, part.times(nest.lanes).plus(lane), body)
            leads = [lane.is_under(1), thread.is_under(nest.threads)]
            if not nest.exchange_bytes:
                with code.when(*leads, *self._are_inside(starts[0])):
                    self._store(self._at(starts[0]), {Accumulator(body.dtype): totals[0]})
                return
            with code.when(*leads):
                for cell, total in zip(tile, totals, strict=True):
                    slot = part
                    for (start, within), group in zip(cell, groups, strict=True):
                        slot = slot.times(group.span).plus(start).plus(within)
                    write(total, code.advance(self.exchange, slot.in_bits(64), body.dtype.itemsize))
        barrier(code)
        self._store_exchanged(corners, body)
        barrier(code)

    def _totals(
        self, positions: list[Position], lanes: list[Lanes], sharer: Index, body: Expr
    ) -> list[Vector]:
        """Reduces this thread's share at each position, and then joins those of its warp."""
        nest, stage, code = self.nest, self.stage, self.code
        combine, identity = combination(code, stage.combine, body.dtype)
        sums = [Variable(identity) for _ in positions]

        def accumulate(starts: list[Position], runs: list[_Run]) -> None:
            for here, shifts in self._rounds(starts, runs):
                totals = [each.get() for each in sums]
                for shift in shifts:
                    pairs = zip(here, lanes, strict=True)
                    terms = [self._terms(p.shifted(shift), own, body) for p, own in pairs]
                    for each in zip(*terms, strict=True):
                        totals = list(map(combine, totals, each))
                for total, variable in zip(totals, sums, strict=True):
                    variable.set(total)

        others = [_Run(a, stage.extents[a], 1) for a in stage.reduced_axes if a != nest.axis]
        if (axis := nest.axis) is None:
            accumulate(positions, others)
        else:
            stride = nest.lanes * nest.slices * nest.vector
            whole, rest = divmod(stage.extents[axis], stride)
            positions = [each.advanced(axis, sharer.in_bits(64), nest.vector) for each in positions]
            if whole:
                accumulate(positions, [*others, _Run(axis, whole, stride)])
            if rest:
                with code.when(sharer.is_under(rest // nest.vector)):
                    accumulate([each.shifted({axis: whole * stride}) for each in positions], others)
        totals = [each.get() for each in sums]
        for bit in range(nest.lanes.bit_length() - 1):
            totals = [combine(total, from_other_lane(total, 1 << bit)) for total in totals]
        return totals

    def _terms(self, position: Position, lanes: Lanes, body: Expr) -> list[Vector]:
        """The terms of one turn. Whoever wants another lane of a vector finds it loaded."""

        def lane_of(load: Access, start: Position, lane: int) -> Vector:
            vector = read(self.code, start.pointers[load], load.dtype, vector_width(load))
            return vector.shuffled([lane])

        nest, terms = self.nest, []
        for at in range(nest.vector):
            here = position if nest.axis is None else position.shifted({nest.axis: at})
            known: Known = {load: lane_of(load, position, at) for load in nest.vector_loads}
            known |= {load: lane_of(load, here, lane) for load, lane in lanes.items()}
            terms.append(here.value(body, known))
        return terms

    def _rounds(
        self, positions: list[Position], runs: list[_Run]
    ) -> Iterator[tuple[list[Position], list[dict[int, int]]]]:
        """Writes loops over `runs`. Yields, within them, the positions and the shifts to unroll."""
        if math.prod(run.turns for run in runs) <= self.nest.unroll:
            ranges = (range(0, run.turns * run.stride, run.stride) for run in runs)
            axes = [run.axis for run in runs]
            yield positions, [dict(zip(axes, at, strict=True)) for at in itertools.product(*ranges)]
            return
        (axis, count, stride), *inner = runs
        chunk = even_size(count, self.nest.unroll // math.prod(run.turns for run in inner))
        with self.code.loop(count // chunk) as counter:
            moved = [position.advanced(axis, counter, chunk * stride) for position in positions]
            yield from self._rounds(moved, [_Run(axis, chunk, stride)] * (chunk > 1) + inner)
        if rest := count % chunk:
            moved = [position.shifted({axis: (count - rest) * stride}) for position in positions]
            yield from self._rounds(moved, [_Run(axis, rest, stride), *inner])

    def _store_exchanged(self, corners: list[Index], body: Expr) -> None:
        """A thread for each result joins its slices, so the stores are compiled once, and coalesce."""
        code, nest, size = self.code, self.nest, body.dtype.itemsize
        spans, threads = [group.span for group in nest.groups], self.thread.bound
        count = math.prod(spans)
        turns = -(-count // threads)
        combine, total = combination(code, self.stage.combine, body.dtype)
        with code.loop(turns) as turn:
            slot = counting(code, turn, turns).times(threads).plus(self.thread)
            indices = list(map(Index.plus, corners, slot.digits(spans)))
            with code.when(slot.is_under(count), *self._are_inside(indices)):
                position = self._at(indices)
                self._load_ahead(position)
                first = code.advance(self.exchange, slot.in_bits(64), size)
                inline, held = min(nest.slices, _MOST_SUMMED_INLINE), Variable(total)
                with code.loop(nest.slices // inline) as counter:
                    at = code.advance(first, counter, inline * count * size)
                    total = held.get()
                    for part in range(inline):
                        pointer = code.offset(at, part * count * size)
                        total = combine(total, read(code, pointer, body.dtype, 1, changes=True))
                    held.set(total)
                self._store(position, {Accumulator(body.dtype): total})
