"""Writes one task of a nest, as each thread of a block sees it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dlplugins.backends.cuda.mapping import Group, Nest, vector_width
from dlplugins.backends.cuda.scatters import emit_scatter
from dlplugins.backends.cuda.target import WARP
from dlplugins.backends.cuda.threads import (
    Index,
    barrier,
    counting,
    from_other_lane,
    located,
    only_if,
)
from dlplugins.backends.llvm.codegen import Known, Position, read, write
from dlplugins.backends.llvm.functions import combination
from dlplugins.backends.llvm.vectors import Vector
from dlplugins.compiler.loop_ir import STATUS, Access, Expr, Total, accesses
from dlplugins.compiler.reshaping import even_size
from dlplugins.graph.spec import INT64

_MOST_SUMMED_INLINE = 16

# For each load that is made as a vector, the lane that is wanted.
Lanes = dict[Access, int]


class _Run(NamedTuple):
    """Some turns along a reduced axis, each of `step` positions."""

    axis: int
    turns: int
    step: int


class _Cell(NamedTuple):
    """A position in a thread's tile, along one group: a lane of the vector at `start`."""

    start: Index
    lane: int


def _cells_along(group: Group, thread: Index) -> list[_Cell]:
    width = vector_width(group.vector_load) if group.vector_load else 1
    starts = (thread.plus(run * group.threads).times(width) for run in range(group.tile // width))
    return [_Cell(start, lane) for start in starts for lane in range(width)]


class Emitter:
    """`start` points at the stage's first position, and `exchange` at shared memory."""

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

    def _at(self, positions: Sequence[Index], place: Position | None = None) -> Position:
        """Where a position lies outside its group, another that is safe to load from."""
        place = place or self.start
        for group, position in zip(self.nest.groups, positions, strict=True):
            place = located(place, self.stage.extents, group.axes, position.clamped(group.size))
        return place

    def _are_inside(self, positions: Sequence[Index]) -> list[str]:
        pairs = zip(self.nest.groups, positions, strict=True)
        return [position.is_under(group.size) for group, position in pairs]

    def _load_ahead(self, place: Position) -> None:
        """No load may pass a store, so each that came after one would wait for memory anew."""
        written = {store.target.buffer for store in self.stage.stores}
        for store in self.stage.stores:
            for load in accesses(store.value):
                if written.isdisjoint(each.buffer for each in accesses(load)):
                    place.value(load, {})

    def _store(self, place: Position, known: Known) -> None:
        self._load_ahead(place)
        failed = place.store(self.stage.stores, known, {})
        if failed is not None:
            status = next(each for each in self.stage.in_memory if each.buffer is STATUS)
            with self.code.when(failed.lane(0)):
                write(Vector.constant(self.code, 1, INT64), self.start.pointers[status])

    def _map(self, group: Group, corner: Index) -> None:
        with only_if(self.code, [self.thread.is_under(group.threads)]):
            first = corner.plus(self.thread.known_under(group.threads))
            positions = [first.plus(run * group.threads) for run in range(group.tile)]
            places = [self._at([position]) for position in positions]
            for place in places:
                self._load_ahead(place)
            for position, place in zip(positions, places, strict=True):
                with only_if(self.code, self._are_inside([position])):
                    self._store(place, {})

    def _reduce(self, corners: list[Index], body: Expr) -> None:
        nest, code, groups = self.nest, self.code, self.nest.groups
        whole_warps = -(-nest.threads // WARP) * WARP
        with only_if(code, [self.thread.is_under(whole_warps)]):
            thread = self.thread.known_under(whole_warps)
            part, *own, lane = thread.digits(
                [nest.slices, *(g.threads for g in groups), nest.lanes]
            )
            tile = list(itertools.product(*map(_cells_along, groups, own)))
            loaded = self.start._replace(
                pointers={e: self.start.pointers[e] for e in accesses(body)}
            )
            starts = [
                [at.plus(c.start) for at, c in zip(corners, cell, strict=True)] for cell in tile
            ]
            lanes = [
                {g.vector_load: c.lane for g, c in zip(groups, cell, strict=True) if g.vector_load}
                for cell in tile
            ]
            places = [self._at(each, loaded) for each in starts]
            totals = self._totals(places, lanes, part.times(nest.lanes).plus(lane), body)
            leads = [lane.is_under(1), thread.is_under(nest.threads)]
            if not nest.exchange_bytes:
                with only_if(code, leads + self._are_inside(starts[0])):
                    self._store(self._at(starts[0]), {Total(body.dtype): totals[0]})
                return
            with only_if(code, leads):
                for cell, total in zip(tile, totals, strict=True):
                    slot = part
                    for (start, within), group in zip(cell, groups, strict=True):
                        slot = slot.times(group.span).plus(start).plus(within)
                    write(total, code.advance(self.exchange, slot.in_bits(64), body.dtype.itemsize))
        barrier(code)
        self._store_exchanged(corners, body)
        barrier(code)

    def _totals(
        self, places: list[Position], lanes: list[Lanes], sharer: Index, body: Expr
    ) -> list[Vector]:
        """Reduces this thread's share at each place, and then joins those of its warp."""
        nest, stage, code = self.nest, self.stage, self.code
        combine, identity = combination(code, stage.combine, body.dtype)
        sums = [code.variable(identity.type) for _ in places]
        for variable in sums:
            code.do(f"store {identity}, ptr {variable}")

        def current() -> list[Vector]:
            names = (code.effect(f"load {identity.type}, ptr {variable}") for variable in sums)
            return [Vector(code, name, body.dtype, 1) for name in names]

        def accumulate(starts: list[Position], runs: list[_Run]) -> None:
            for here, shifts in self._rounds(starts, runs):
                totals = current()
                for shift in shifts:
                    terms = [
                        self._terms(p.shifted(shift), own, body)
                        for p, own in zip(here, lanes, strict=True)
                    ]
                    for each in zip(*terms, strict=True):
                        totals = list(map(combine, totals, each))
                for total, variable in zip(totals, sums, strict=True):
                    code.do(f"store {total}, ptr {variable}")

        reduced = range(stage.rank, len(stage.extents))
        others = [_Run(axis, stage.extents[axis], 1) for axis in reduced if axis != nest.axis]
        if (axis := nest.axis) is None:
            accumulate(places, others)
        else:
            step = nest.lanes * nest.slices * nest.vector
            whole, rest = divmod(stage.extents[axis], step)
            places = [each.advanced(axis, sharer.in_bits(64), nest.vector) for each in places]
            if whole:
                accumulate(places, [*others, _Run(axis, whole, step)])
            if rest:
                with only_if(code, [sharer.is_under(rest // nest.vector)]):
                    accumulate([each.shifted({axis: whole * step}) for each in places], others)
        totals = current()
        for bit in range(nest.lanes.bit_length() - 1):
            totals = [combine(total, from_other_lane(total, 1 << bit)) for total in totals]
        return totals

    def _terms(self, place: Position, lanes: Lanes, body: Expr) -> list[Vector]:
        """Those of one step. Whoever wants another lane of a vector finds it loaded."""

        def lane_of(load: Access, start: Position, lane: int) -> Vector:
            return read(self.code, start.pointers[load], load.dtype, vector_width(load)).shuffled(
                [lane]
            )

        nest, terms = self.nest, []
        for step in range(nest.vector):
            here = place if nest.axis is None else place.shifted({nest.axis: step})
            known: Known = {load: lane_of(load, place, step) for load in nest.vector_loads}
            known |= {load: lane_of(load, here, lane) for load, lane in lanes.items()}
            terms.append(here.value(body, known))
        return terms

    def _rounds(
        self, places: list[Position], runs: list[_Run]
    ) -> Iterator[tuple[list[Position], list[dict[int, int]]]]:
        """Writes loops over `runs`. Yields, within them, the places and the steps to unroll there."""
        if math.prod(run.turns for run in runs) <= self.nest.unroll:
            ranges = (range(0, run.turns * run.step, run.step) for run in runs)
            axes = [run.axis for run in runs]
            yield places, [dict(zip(axes, at, strict=True)) for at in itertools.product(*ranges)]
            return
        (axis, count, step), *inner = runs
        chunk = even_size(count, self.nest.unroll // math.prod(run.turns for run in inner))
        with self.code.loop(count // chunk) as counter:
            moved = [place.advanced(axis, counter, chunk * step) for place in places]
            yield from self._rounds(moved, [_Run(axis, chunk, step)] * (chunk > 1) + inner)
        if rest := count % chunk:
            moved = [place.shifted({axis: (count - rest) * step}) for place in places]
            yield from self._rounds(moved, [_Run(axis, rest, step), *inner])

    def _store_exchanged(self, corners: list[Index], body: Expr) -> None:
        """A thread for each result joins its slices, so the stores are compiled once, and coalesce."""
        code, nest, size = self.code, self.nest, body.dtype.itemsize
        spans, threads = [group.span for group in nest.groups], self.thread.bound
        count = math.prod(spans)
        turns = -(-count // threads)
        combine, total = combination(code, self.stage.combine, body.dtype)
        with code.loop(turns) as turn:
            slot = counting(code, turn, turns).times(threads).plus(self.thread)
            positions = list(map(Index.plus, corners, slot.digits(spans)))
            with only_if(code, [slot.is_under(count), *self._are_inside(positions)]):
                place = self._at(positions)
                self._load_ahead(place)
                first = code.advance(self.exchange, slot.in_bits(64), size)
                inline, held = min(nest.slices, _MOST_SUMMED_INLINE), code.variable(total.type)
                code.do(f"store {total}, ptr {held}")
                with code.loop(nest.slices // inline) as counter:
                    at = code.advance(first, counter, inline * count * size)
                    total = Vector(
                        code, code.effect(f"load {total.type}, ptr {held}"), body.dtype, 1
                    )
                    for part in range(inline):
                        pointer = code.offset(at, part * count * size)
                        total = combine(total, read(code, pointer, body.dtype, 1, changes=True))
                    code.do(f"store {total}, ptr {held}")
                self._store(place, {Total(body.dtype): total})
