"""The one emitter: a nest becomes a function, with one axis in vectors and its tile unrolled."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from dlplugins.graph.spec import BOOL, DType
from dlplugins.machines.kernel import (
    Access,
    Apply,
    Expr,
    Literal,
    Store,
    Total,
    Write,
    subexpressions,
)
from dlplugins.machines.llvm.builder import Function, Module
from dlplugins.machines.llvm.functions import FUNCTIONS
from dlplugins.machines.llvm.vectors import Vector, element_type
from dlplugins.machines.plan import Nest

_BYTE: DType = np.dtype(np.uint8)


class _Place(NamedTuple):
    """Where in the nest an expression is evaluated: a pointer for each access, and the vector."""

    pointers: dict[Access, str]
    axis: int
    width: int


def emit_nest(module: Module, nest: Nest, grid: int) -> str:
    """Defines a function that takes a pointer for each access in memory, and returns its name."""
    emitter = _Emitter(module, nest)
    emitter.emit(grid)
    return module.define(emitter.code)


def _identity(combine: str, dtype: DType) -> Any:
    if (identity := getattr(np, combine).identity) is not None:
        return identity
    if dtype.kind == "f":
        low, high = -np.inf, np.inf
    else:
        low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if combine == "maximum" else high


class _Emitter:
    def __init__(self, module: Module, nest: Nest) -> None:
        self.nest, self.stage = nest, nest.stage
        self.touched = self.stage.in_memory()
        self.code = Function(module, ["ptr noalias"] * len(self.touched))
        self.rows_axis, self.columns_axis = self.stage.rank - 2, self.stage.rank - 1
        self.rows, self.columns = self.stage.extents[self.rows_axis : self.stage.rank]
        self.failures = self.code.variable("i64")

    def emit(self, grid: int) -> None:
        code, stage = self.code, self.stage
        start = _Place(dict(zip(self.touched, code.parameters, strict=True)), self.columns_axis, 1)
        code.do(f"store i64 0, ptr {self.failures}")
        self._hoist_invariants(start, grid)
        with self._loops(start, range(grid, self.rows_axis)) as corner:
            if stage.body is None:
                for row, (column, width) in itertools.product(range(self.rows), self._vectors()):
                    self._stores(self._in_tile(corner, row, column)._replace(width=width), {})
            else:
                self._reduce_tile(corner, stage.body)
        for status in {store.target for store in stage.stores if store.mode is Write.FLAG}:
            failures = code.effect(f"load i64, ptr {self.failures}")
            with code.when(code.effect(f"icmp ne i64 {failures}, 0")):
                code.do(f"store atomic i64 1, ptr {start.pointers[status]} monotonic, align 8")
        code.do("ret void")

    def _hoist_invariants(self, place: _Place, grid: int) -> None:
        """Evaluates what no loop changes. Later uses then find it known."""
        written = {store.target for store in self.stage.stores}
        looped = range(grid, len(self.stage.extents))

        def hoist(expr: Expr) -> bool:
            if isinstance(expr, Apply):
                invariant = all([hoist(operand) for operand in expr.operands])  # noqa: C419
            elif isinstance(expr, Access):
                invariant = (
                    expr not in written and not expr.via and not any(map(expr.varies, looped))
                )
            else:
                invariant = isinstance(expr, Literal)
            if invariant:
                self._value(expr, place, {})
            return invariant

        if self.stage.outputs * self.stage.depth > 1:
            for expr in (self.stage.body, *(store.value for store in self.stage.stores)):
                if expr is not None:
                    hoist(expr)

    def _vectors(self) -> list[tuple[int, int]]:
        """The first column and the width of each vector in a row of the tile."""
        lanes = 1 if self.nest.folds else self.nest.lanes
        return [(at, min(lanes, self.columns - at)) for at in range(0, self.columns, lanes)]

    def _advanced(self, place: _Place, axis: int, counter: str, step: int = 1) -> _Place:
        pointers = {
            access: self.code.advance(
                pointer, counter, step * access.strides[axis] * access.dtype.itemsize
            )
            for access, pointer in place.pointers.items()
        }
        return place._replace(pointers=pointers)

    def _shifted(self, place: _Place, steps: dict[int, int]) -> _Place:
        def nbytes(access: Access) -> int:
            return (
                sum(n * access.strides[axis] for axis, n in steps.items()) * access.dtype.itemsize
            )

        pointers = {each: self.code.offset(at, nbytes(each)) for each, at in place.pointers.items()}
        return place._replace(pointers=pointers)

    def _in_tile(self, place: _Place, row: int, column: int) -> _Place:
        return self._shifted(place, {self.rows_axis: row, self.columns_axis: column})

    @contextmanager
    def _loops(self, place: _Place, axes: Sequence[int]) -> Iterator[_Place]:
        with ExitStack() as loops:
            for axis in axes:
                counter = loops.enter_context(self.code.loop(self.stage.extents[axis]))
                place = self._advanced(place, axis, counter)
            yield place

    def _reduce_tile(self, corner: _Place, body: Expr) -> None:
        code, stage, lanes = self.code, self.stage, self.nest.lanes
        identity = Vector.constant(code, _identity(stage.combine, body.dtype), body.dtype)
        combine = FUNCTIONS[stage.combine]
        cells = [(row, *vector) for row in range(self.rows) for vector in self._vectors()]
        starts = [identity.widened(lanes if self.nest.folds else width) for *_, width in cells]
        sums = [code.variable(start.type) for start in starts]
        for start, variable in zip(starts, sums, strict=True):
            code.do(f"store {start}, ptr {variable}")

        def current(at: int) -> Vector:
            name = code.effect(f"load {starts[at].type}, ptr {sums[at]}")
            return Vector(code, name, body.dtype, starts[at].width)

        def accumulate(place: _Place, folded: int = 0) -> None:
            for at, (row, column, width) in enumerate(cells):
                here = self._in_tile(place, row, column)._replace(width=folded or width)
                term = self._value(body, here, {}).widened(here.width)
                if 0 < folded < lanes:
                    term = term.shuffled(
                        [min(n, folded) for n in range(lanes)], identity.widened(folded)
                    )
                code.do(f"store {combine(current(at), term)}, ptr {sums[at]}")

        in_body = {
            part: corner.pointers[part] for part in subexpressions(body) if isinstance(part, Access)
        }
        last = len(stage.extents) - 1
        axes = range(stage.rank, last + (not self.nest.folds))
        with self._loops(corner._replace(pointers=in_body), axes) as place:
            if self.nest.folds:
                place = place._replace(axis=last)
                whole, rest = divmod(stage.extents[last], lanes)
                if whole:
                    with code.loop(whole) as counter:
                        accumulate(self._advanced(place, last, counter, lanes), lanes)
                if rest:
                    accumulate(self._shifted(place, {last: whole * lanes}), rest)
            else:
                accumulate(place)

        totals = [current(at) for at in range(len(cells))]
        if self.nest.folds:
            totals = [_folded(total, combine) for total in totals]
        self._finish_tile(corner, cells, totals)

    def _finish_tile(self, corner: _Place, cells: Sequence[Any], totals: Sequence[Vector]) -> None:
        """Spills the tile and loops over it, so that the stores are compiled once, not for each."""
        code, dtype = self.code, totals[0].dtype
        lanes = self.nest.lanes
        if len(totals) == 1:
            self._stores(corner._replace(width=self.columns), {Total(dtype): totals[0]})
            return
        tile = code.variable(f"[{self.rows * self.columns * dtype.itemsize} x i8]")
        for (row, column, _), total in zip(cells, totals, strict=True):
            self._write(total, code.offset(tile, (row * self.columns + column) * dtype.itemsize))
        whole, rest = divmod(self.columns, lanes)
        with code.loop(self.rows) as row:
            place = self._advanced(corner, self.rows_axis, row)
            spilled = code.advance(tile, row, self.columns * dtype.itemsize)
            for first, count, width in ((0, whole, lanes), (whole * lanes, 1, rest)):
                if count and width:
                    with code.loop(count) as vector:
                        here = self._shifted(place, {self.columns_axis: first})
                        here = self._advanced(here, self.columns_axis, vector, lanes)
                        at = code.offset(spilled, first * dtype.itemsize)
                        total = self._read(
                            code.advance(at, vector, lanes * dtype.itemsize), dtype, width, True
                        )
                        self._stores(here._replace(width=width), {Total(dtype): total})

    def _value(self, expr: Expr, place: _Place, known: dict[Expr, Vector]) -> Vector:
        if isinstance(expr, Apply):
            operands = [self._value(operand, place, known) for operand in expr.operands]
            if expr.function == "astype":
                return operands[0].astype(expr.dtype)
            return FUNCTIONS[expr.function](*operands)
        if isinstance(expr, Literal):
            return Vector.constant(self.code, expr.number, expr.dtype)
        if isinstance(expr, Total) or expr in known:
            return known[expr]
        if expr.is_contiguous(place.axis) or not expr.varies(place.axis) or place.width == 1:
            width = place.width if expr.varies(place.axis) else 1
            return self._read(self._address(expr, place, known), expr.dtype, width)
        stored = _BYTE if expr.dtype == BOOL else expr.dtype
        element, vector = element_type(stored), Vector(self.code, "poison", stored, place.width)
        for lane in range(place.width):
            value = self.code.pure(
                f"load {element}, ptr {self._address(expr, place, known, lane)}, align 1"
            )
            vector = vector.made(f"insertelement {vector}, {element} {value}, i32 {lane}")
        return vector.astype(expr.dtype)

    def _address(
        self, access: Access, place: _Place, known: dict[Expr, Vector], lane: int = 0
    ) -> str:
        size = access.dtype.itemsize
        pointer = self.code.offset(place.pointers[access], lane * access.strides[place.axis] * size)
        for index, stride in access.via:
            if index in known:
                position = known[index].lane(lane)
            else:
                position = self.code.pure(
                    f"load i64, ptr {self._address(index, place, known, lane)}, align 1"
                )
            pointer = self.code.advance(pointer, position, stride * size)
        return pointer

    def _read(self, pointer: str, dtype: DType, width: int, changes: bool = False) -> Vector:
        stored = _BYTE if dtype == BOOL else dtype
        load = f"load <{width} x {element_type(stored)}>, ptr {pointer}, align 1"
        name = self.code.effect(load) if changes else self.code.pure(load)
        return Vector(self.code, name, stored, width).astype(dtype)

    def _write(self, value: Vector, pointer: str, mode: Write = Write.SET) -> None:
        if mode is Write.ADD:
            value = self._read(pointer, value.dtype, value.width, changes=True) + value
        stored = value.astype(_BYTE) if value.dtype == BOOL else value
        self.code.do(f"store {stored}, ptr {pointer}, align 1")

    def _stores(self, place: _Place, known: dict[Expr, Vector]) -> None:
        failed: Vector | None = None
        for store in self.stage.stores:
            value = self._value(store.value, place, known)
            if store.mode is Write.FLAG:
                failed = value if failed is None else failed | value
                continue
            if store.mode is not Write.LOCAL:
                self._store(store, value.widened(place.width), place, known)
            known[store.target] = value
        if failed is not None:
            code = self.code
            bits = code.effect(f"bitcast {failed} to i{failed.width}")
            bits = code.effect(f"zext i{failed.width} {bits} to i64")
            before = code.effect(f"load i64, ptr {self.failures}")
            code.do(f"store i64 {code.effect(f'or i64 {before}, {bits}')}, ptr {self.failures}")

    def _store(self, store: Store, value: Vector, place: _Place, known: dict[Expr, Vector]) -> None:
        if store.target.is_contiguous(place.axis) or place.width == 1:
            self._write(value, self._address(store.target, place, known), store.mode)
            return
        for lane in range(place.width):
            self._write(
                value.shuffled([lane]), self._address(store.target, place, known, lane), store.mode
            )


def _folded(vector: Vector, combine: Any) -> Vector:
    while vector.width > 1:
        half = vector.width // 2
        vector = combine(vector.shuffled(range(half)), vector.shuffled(range(half, 2 * half)))
    return vector
