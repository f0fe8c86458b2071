"""Writes a nest as an LLVM function for the CPU, with one axis in vectors and its tile unrolled."""

from collections.abc import Callable
from functools import cache

from dlplugins.backends.cpu.streaming import stream, streamed_targets
from dlplugins.backends.cpu.tiling import interleaving
from dlplugins.backends.llvm.builder import Function, Module
from dlplugins.backends.llvm.codegen import Known, Position, read, write
from dlplugins.backends.llvm.costs import arithmetic_cost
from dlplugins.backends.llvm.functions import combination
from dlplugins.backends.llvm.vectors import Variable, Vector
from dlplugins.compiler.loop_ir import (
    Access,
    Accumulator,
    Buffer,
    Expr,
    Rewriter,
    Stage,
    Write,
    accesses,
)
from dlplugins.compiler.memory_plan import Nest
from dlplugins.graph.arrays import CACHE_LINE
from dlplugins.graph.spec import DType

# A buffer this large has left the nearer caches by the time that a tile's stores come back to it.
_PREFETCHED_FROM = 128 * 1024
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
        kind = buffer.dtype, access.is_counter, buffer.nbytes >= _PREFETCHED_FROM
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

    def _function(self, touched: list[Access], extra_pointers: int = 0) -> Position:
        code = Function(self.module, ["ptr noalias"] * (len(touched) + extra_pointers))
        return Position(code, dict(zip(touched, code.parameters, strict=False)), self.columns_axis)

    def _cell(self, corner: Position, row: int, column: int, width: int) -> Position:
        moved = corner.shifted({self.rows_axis: row, self.columns_axis: column})
        return moved._replace(width=width)

    def emit(self, grid: int) -> str:
        code, stage = self.code, self.stage
        code.do(f"store i64 0, ptr {self.failures}")
        if stage.outputs > 1:
            written = {store.target for store in stage.stores}
            self.start.hoist(stage.values, range(grid, len(stage.extents)), written)
        with self.start.loops(stage.extents, range(grid, self.rows_axis)) as corner:
            if stage.body is None:
                for row, column, width in self.cells:
                    is_square = width == self.nest.lanes and self.rows % width == 0
                    across = (self.rows_axis, row) if is_square else None
                    self._store(self._cell(corner, row, column, width)._replace(across=across), {})
            elif len(self.cells) == 1 or (
                len(self.cells) <= 4 and not stage.factors and arithmetic_cost(stage.values) < 2
            ):
                for cell, total in zip(self.cells, self._totals(corner, stage.body), strict=True):
                    self._store(self._cell(corner, *cell), {Accumulator(total.dtype): total})
            else:
                self._prefetch(corner, stage.body)
                self._store_tile(corner, self._spilled_tile(corner, stage.body), stage.body.dtype)
        for status in set(stage.targets(Write.FLAG)):
            failures = code.effect(f"load i64, ptr {self.failures}")
            with code.when(code.effect(f"icmp ne i64 {failures}, 0")):
                code.do(f"store atomic i64 1, ptr {self.start.pointers[status]} monotonic, align 8")
        code.do("ret void")
        return self.module.define(code)

    def _totals(self, corner: Position, body: Expr) -> list[Vector]:
        """Runs the reduced axes, with an accumulator in a register for each cell of the tile."""
        code, stage, (_, lanes, folds) = corner.code, self.stage, self.nest
        combine, identity = combination(code, stage.combine, body.dtype)
        sums = [Variable(identity.widened(lanes if folds else width)) for *_, width in self.cells]

        def accumulate(position: Position, folded: int = 0) -> None:
            for total, (row, column, width) in zip(sums, self.cells, strict=True):
                term = self._cell(position, row, column, folded or width).value(body, {})
                term = term.widened(folded or width)
                if 0 < folded < lanes:
                    picks = [min(lane, folded) for lane in range(lanes)]
                    term = term.shuffled(picks, identity.widened(folded))
                total.set(combine(total.get(), term))

        last = len(stage.extents) - 1
        is_short = stage.reduced and stage.extents[last] * len(self.cells) <= _MOST_UNROLLED
        looped = stage.reduced_axes[:-1] if folds or is_short else stage.reduced_axes
        with corner.only(accesses(body)).loops(stage.extents, looped) as position:
            if folds:
                position = position._replace(axis=last)
                whole, rest = divmod(stage.extents[last], lanes)
                if whole:
                    with code.loop(whole) as counter:
                        accumulate(position.advanced(last, counter, lanes), lanes)
                if rest:
                    accumulate(position.shifted({last: whole * lanes}), rest)
            else:
                for at in range(stage.extents[last] if is_short else 1):
                    accumulate(position.shifted({last: at}))
        totals = [total.get() for total in sums]
        return [_folded(total, combine) for total in totals] if folds else totals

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
        tile = self.code.variable(f"[{self.rows * self.columns * size} x i8]")
        pointers = [corner.pointers[each] for each in loads]
        self.code.call(self.module.define(inner.code), [*pointers, tile])
        return tile

    def _prefetch(self, corner: Position, body: Expr) -> None:
        """Asks for what the stores will touch, so that it arrives while the tile is reduced."""
        needless = [*accesses(body), *self.streamed]
        far = [
            each
            for each in corner.pointers
            if each not in needless and each.buffer.nbytes >= _PREFETCHED_FROM and not each.indices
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
        with code.loop(self.rows) as row:
            position = corner.advanced(self.rows_axis, row)
            spilled = code.advance(tile, row, self.columns * size)
            for first, count, width in ((0, whole, lanes), (whole * lanes, 1, rest)):
                if count and width:
                    with code.loop(count) as vector:
                        at = code.advance(code.offset(spilled, first * size), vector, lanes * size)
                        here = position.shifted({self.columns_axis: first})
                        here = here.advanced(self.columns_axis, vector, lanes)._replace(width=width)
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


def _folded(vector: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    while vector.width > 1:
        half = vector.width // 2
        vector = combine(vector.shuffled(range(half)), vector.shuffled(range(half, 2 * half)))
    return vector
