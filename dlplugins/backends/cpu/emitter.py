"""Writes a nest as an LLVM function for the CPU, with one axis in vectors and its tile unrolled."""

from collections.abc import Callable
from functools import cache

import numpy as np

from dlplugins.backends.cpu.caches import caches
from dlplugins.backends.cpu.dots import Dot, dot_in
from dlplugins.backends.cpu.streaming import stream, streamed_targets
from dlplugins.backends.cpu.tiling import interleaving
from dlplugins.backends.llvm.builder import Function, Module, Number
from dlplugins.backends.llvm.codegen import Known, Position
from dlplugins.backends.llvm.costs import arithmetic_cost
from dlplugins.backends.llvm.functions import combination
from dlplugins.backends.llvm.memory import lane_mask, read, write
from dlplugins.backends.llvm.vectors import Variable, Vector
from dlplugins.compiler.loop_ir import (
    Access,
    Accumulator,
    Apply,
    Buffer,
    Expr,
    Rewriter,
    Stage,
    Write,
    accesses,
)
from dlplugins.compiler.memory_plan import Nest
from dlplugins.compiler.narrow import INT8
from dlplugins.graph.arrays import CACHE_LINE
from dlplugins.graph.sizes import divides, hint, varies
from dlplugins.graph.spec import DType

# A buffer this large has left the nearer caches by the time that a tile's stores come back to it.
_PREFETCHED_FROM = caches().second // 8
_MOST_UNROLLED = 16


def emit_nest(module: Module, nest: Nest, grid: int) -> str:
    """Defines a function that takes a pointer for each access in memory, and returns its name."""
    streamed = streamed_targets(nest.stage)
    streams = tuple(store.target in streamed for store in nest.stage.stores)
    key = (nest.lanes, nest.folds, streams, _form(nest.stage, grid))
    if key not in module.known:
        module.known[key] = _Emitter(module, nest, streamed).emit(grid)
    return module.known[key]


def _form(stage: Stage, grid: int) -> Stage:
    """All that a stage's code depends on, so that repeated layers are written once."""
    numbers: dict[Access, int] = {}

    def anonymous(access: Access) -> Access:
        buffer, number = access.buffer, numbers.setdefault(access, len(numbers))
        kind = buffer.dtype, access.is_counter, hint(buffer.nbytes) >= _PREFETCHED_FROM
        return Access(_stand_in(*kind), number, access.strides[grid:], access.indices)

    return Rewriter(anonymous).stage(stage, stage.extents[grid:])


@cache
def _stand_in(dtype: DType, is_counter: bool, is_prefetched: bool) -> Buffer:
    """One buffer for all those whose accesses have the same code."""
    return Buffer(0, dtype)


class _Emitter:
    def __init__(self, module: Module, nest: Nest, streamed: list[Access]) -> None:
        self.module, self.nest, self.stage, self.streamed = module, nest, nest.stage, streamed
        self.rows_axis, self.columns_axis = self.stage.rank - 2, self.stage.rank - 1
        self.rows, self.columns = self.stage.extents[self.rows_axis : self.stage.rank]
        lanes = 1 if nest.folds else nest.lanes
        self.cells = [
            (row, column, min(lanes, self.columns - column))
            for row in range(self.rows)
            for column in range(0, self.columns, lanes)
        ]
        """The row, first column and width of each accumulator."""
        self.start = self._function(self.stage.in_memory)
        self.code = self.start.code
        self.failures = self.code.variable("i64")
        self.is_whole = False
        """Whether the tile being written is known to have all its columns."""

    def _function(self, touched: list[Access], extra_pointers: int = 0) -> Position:
        limits = self.stage.limits
        count = len(touched) + len(limits) + extra_pointers
        code = Function(self.module, ["ptr noalias"] * count, is_inner=True)
        pointers = dict(zip([*touched, *limits], code.parameters, strict=False))
        return Position(code, pointers, self.columns_axis, limits=limits)

    def _cell(self, corner: Position, row: int, column: int, width: int) -> Position:
        """At a ragged end, a row or a single column repeats the last one, and a vector is masked."""
        if not corner.limits:
            return corner.shifted({self.rows_axis: row, self.columns_axis: column})._replace(
                width=width
            )
        moved = corner.clamped(self.rows_axis, row, corner.room(self.rows_axis, self.rows))
        return self._columns(moved, self._room(corner), column, width)

    def _room(self, corner: Position) -> Number:
        """How many of the tile's columns there are."""
        return self.columns if self.is_whole else corner.room(self.columns_axis, self.columns)

    def _columns(self, position: Position, room: Number, column: int, width: int) -> Position:
        if width == 1:
            return position.clamped(self.columns_axis, column, room)
        valid = position.code.integer("sub", room, column) if isinstance(room, str) else None
        return position.shifted({self.columns_axis: column})._replace(width=width, valid=valid)

    def emit(self, grid: int) -> str:
        code, stage = self.code, self.stage
        code.do(f"store i64 0, ptr {self.failures}")
        extents = stage.extents[grid : stage.rank]
        counts: list[Number] = [*filter(varies, extents), *map(self.start.left, stage.limits)]
        for count in counts:
            if (is_positive := code.is_positive(count)) != "true":
                code.return_if(code.pure(f"xor i1 {is_positive}, true"), "void")
        if stage.outputs != 1:
            written = {store.target for store in stage.stores}
            self.start.hoist(stage.values, range(grid, len(stage.extents)), written)
        with self.start.loops(stage.extents, range(grid, self.rows_axis)) as corner:
            room = self._room(corner)
            if isinstance(room, str) and not (self.module.has_cheap_masks or self.nest.folds):
                for self.is_whole, test in ((True, "icmp eq"), (False, "icmp ne")):
                    with code.when(code.integer(test, room, self.columns)):
                        self._tile(corner)
            else:
                self._tile(corner)
        for status in set(stage.targets(Write.FLAG)):
            failures = code.effect(f"load i64, ptr {self.failures}")
            with code.when(code.effect(f"icmp ne i64 {failures}, 0")):
                code.do(f"store atomic i64 1, ptr {self.start.pointers[status]} monotonic, align 8")
        code.do("ret void")
        return self.module.define(code)

    def _tile(self, corner: Position) -> None:
        stage = self.stage
        if stage.body is None:
            self._store_cells(corner, [{} for _ in self.cells])
        elif len(self.cells) == 1 or (
            len(self.cells) <= 4 and not stage.factors and arithmetic_cost(stage.values) < 2
        ):
            totals = self._totals(corner, stage.body)
            self._store_cells(corner, [{Accumulator(each.dtype): each} for each in totals])
        else:
            self._prefetch(corner, stage.body)
            self._store_tile(corner, self._spilled_tile(corner, stage.body), stage.body.dtype)

    def _store_cells(self, corner: Position, knowns: list[Known]) -> None:
        code, rooms = self.code, (corner.room(self.rows_axis, self.rows), self._room(corner))
        fetched = [load for load in self.stage.loads if load in corner.pointers]
        for (row, column, width), known in zip(self.cells, knowns, strict=True):
            cell = self._columns(corner.shifted({self.rows_axis: row}), rooms[1], column, width)
            if width == self.nest.lanes and self.rows % width == 0 and self.stage.body is None:
                cell = cell._replace(across=(self.rows_axis, row))
            pairs = zip((row, column), rooms, strict=True)
            exists = [
                code.integer("icmp slt", at, n) for at, n in pairs if at and isinstance(n, str)
            ]
            for load in filter(cell.is_transposed, fetched) if exists else ():
                cell.value(load, {})  # Outside the branch, so that the other rows share it.
            with code.when(*exists):
                self._store(cell, known)

    def _totals(self, corner: Position, body: Expr) -> list[Vector]:
        """Runs the reduced axes, with an accumulator in a register for each cell of the tile."""
        code, stage, (_, lanes, folds) = corner.code, self.stage, self.nest
        (combine, identity), dot = combination(code, stage.combine, body.dtype), dot_in(stage)
        sums = [Variable(identity.widened(lanes if folds else width)) for *_, width in self.cells]

        def accumulate(position: Position, folded: int = 0, valid: str | None = None) -> None:
            for total, (row, column, width) in zip(sums, self.cells, strict=True):
                cell = self._cell(position, row, column, width)
                cell = cell._replace(axis=last, width=folded, valid=valid) if folded else cell
                if dot and isinstance(body, Apply):
                    words = [cell.value(each, {}) for each in body.operands]
                    words = [
                        _padded(each, lanes, each.like(0)) if folded else each for each in words
                    ]
                    total.set(dot.added(total.get(), *words))
                    continue
                term = cell.value(body, {})
                term = term.widened(folded or width)
                if valid is not None:
                    # A product's masked factors are zeros, and selecting would part it from its sum.
                    is_zero = stage.factors and all(x.is_contiguous(last) for x in stage.factors)
                    term = term if is_zero else lane_mask(code, lanes, valid).where(term, identity)
                elif 0 < folded < lanes:
                    term = _padded(term, lanes, identity)
                total.set(combine(total.get(), term))

        last, corner = len(stage.extents) - 1, corner.only(accesses(body))
        for cell in self.cells if corner.limits else ():
            self._cell(corner, *cell)  # The loops then find its distance from the corner made.
        if dot and dot.dtype == INT8 and isinstance(body, Apply):
            return self._scaled_totals(corner, body, dot, sums)
        is_fixed = stage.reduced and not stage.is_ragged(last)
        is_short = is_fixed and stage.extents[last] * len(self.cells) <= _MOST_UNROLLED
        looped = stage.reduced_axes[:-1] if folds or is_short else stage.reduced_axes
        with corner.loops(stage.extents, looped) as position:
            if not folds:
                for at in range(stage.extents[last] if is_short else 1):
                    accumulate(position.shifted({last: at}))
            elif is_fixed:
                whole, rest = divmod(stage.extents[last], lanes)
                if whole:
                    with code.loop(whole) as counter:
                        accumulate(position.advanced(last, counter, lanes), lanes)
                if rest:
                    accumulate(position.shifted({last: whole * lanes}), rest)
            else:
                room = position.room(last, stage.extents[last])
                count, left = (code.integer(each, room, lanes) for each in ("udiv", "urem"))
                with code.loop(count) as counter:
                    accumulate(position.advanced(last, counter, lanes), lanes)
                if isinstance(room, str) or not divides(lanes, room):
                    with code.when(code.is_positive(left)):
                        accumulate(position.advanced(last, count, lanes), lanes, left)
        totals = [total.get() for total in sums]
        return [_folded(total, combine) for total in totals] if folds else totals

    def _scaled_totals(
        self, corner: Position, body: Apply, dot: Dot, sums: list[Variable]
    ) -> list[Vector]:
        """Sums whole numbers for as long as their scale stays the same."""
        stage, (*words, scale) = self.stage, body.operands
        last = len(stage.extents) - 1
        shares_scale = stage.reduced and not any(load.varies(last) for load in accesses(scale))
        looped = stage.reduced_axes[:-1] if shares_scale else stage.reduced_axes
        with corner.loops(stage.extents, looped) as position:
            zero = Vector.constant(corner.code, 0, np.dtype(np.int32))
            counts = [zero.widened(width) for *_, width in self.cells]
            for step in range(stage.extents[last] if shares_scale else 1):
                for at, place in enumerate(self.cells):
                    cell = self._cell(position.shifted({last: step}), *place)
                    counts[at] = dot.added(counts[at], *(cell.value(each, {}) for each in words))
            for total, count, place in zip(sums, counts, self.cells, strict=True):
                term = count.astype(body.dtype) * self._cell(position, *place).value(scale, {})
                total.set(total.get().accumulate(term))
        return [total.get() for total in sums]

    def _spilled_tile(self, corner: Position, body: Expr) -> str:
        """Reduces a tile onto the stack, in a function of its own.

        Inline, LLVM would spill accumulators to keep what the stores need in registers.
        """
        loads, size = list(dict.fromkeys(accesses(body))), body.dtype.itemsize
        inner = self._function(loads, extra_pointers=1)
        out = inner.code.parameters[-1]
        for (row, column, _), total in zip(self.cells, self._totals(inner, body), strict=True):
            write(total, inner.code.offset(out, (row * self.columns + column) * size))
        inner.code.do("ret void")
        spare = 2 * self.nest.lanes * bool(corner.limits)  # A ragged row is read in whole vectors.
        tile = self.code.variable(f"[{(self.rows * self.columns + spare) * size} x i8]")
        pointers = [corner.pointers[each] for each in (*loads, *corner.limits)]
        self.code.call(self.module.define(inner.code), [*pointers, tile])
        return tile

    def _prefetch(self, corner: Position, body: Expr) -> None:
        """Asks for what the stores will touch, so that it arrives while the tile is reduced."""
        needless = [*accesses(body), *self.streamed]
        far = [
            each
            for each in corner.pointers
            if each not in needless
            and hint(each.buffer.nbytes) >= _PREFETCHED_FROM
            and not each.indices
            if each.is_contiguous(self.columns_axis) and each.varies(self.rows_axis)
        ]
        if far:
            with corner.only(far).loops(self.stage.extents, [self.rows_axis]) as row:
                for each, pointer in row.pointers.items():
                    for nbytes in range(0, self.columns * each.dtype.itemsize, CACHE_LINE):
                        line = f"ptr {row.code.offset(pointer, nbytes)}", "i32 0", "i32 3", "i32 1"
                        row.code.do(self.module.intrinsic("void", "prefetch.p0", *line))

    def _store_tile(self, corner: Position, tile: str, dtype: DType) -> None:
        """Loops over the tile, so that the stores are compiled once and not for each cell."""
        code, size, lanes = self.code, dtype.itemsize, self.nest.lanes
        lanes *= interleaving(self.stage) if self.columns >= 2 * lanes else 1
        whole, rest = divmod(self.columns, lanes)
        runs: list[tuple[int, Number, int]] = [(0, whole, lanes), (whole * lanes, 1, rest)]
        if isinstance(room := self._room(corner), str):
            runs = [(0, code.integer("udiv", code.integer("add", room, lanes - 1), lanes), lanes)]
        with code.loop(corner.room(self.rows_axis, self.rows)) as row:
            position = corner.advanced(self.rows_axis, row)
            spilled = code.advance(tile, row, self.columns * size)
            for first, count, width in runs:
                if count and width:
                    with code.loop(count) as vector:
                        at = code.advance(code.offset(spilled, first * size), vector, lanes * size)
                        here = position.shifted({self.columns_axis: first})
                        here = here.advanced(self.columns_axis, vector, lanes)._replace(width=width)
                        if isinstance(room, str):
                            valid = code.integer("sub", room, code.integer("mul", vector, lanes))
                            here = here._replace(valid=valid)
                        total = read(code, at, dtype, width, changes=True)
                        self._store(here, {Accumulator(dtype): total})

    def _store(self, position: Position, known: Known) -> None:
        writers = dict.fromkeys(self.streamed, stream)
        code, failed = self.code, position.store(self.stage.stores, known, writers)
        if failed is not None:
            bits = code.effect(f"bitcast {failed} to i{failed.width}")
            bits = code.effect(f"zext i{failed.width} {bits} to i64")
            before = code.effect(f"load i64, ptr {self.failures}")
            code.do(f"store i64 {code.effect(f'or i64 {before}, {bits}')}, ptr {self.failures}")


def _padded(vector: Vector, lanes: int, filling: Vector) -> Vector:
    if vector.width == lanes:
        return vector
    picks = [min(lane, vector.width) for lane in range(lanes)]
    return vector.shuffled(picks, filling.widened(vector.width))


def _folded(vector: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    while vector.width > 1:
        half = vector.width // 2
        vector = combine(vector.shuffled(range(half)), vector.shuffled(range(half, 2 * half)))
    return vector
