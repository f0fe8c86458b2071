"""A position in a nest, and the evaluation of expressions and stores there, a vector at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from dlplugins.backends.llvm.builder import Function
from dlplugins.backends.llvm.functions import FUNCTIONS
from dlplugins.backends.llvm.vectors import Vector, element_type
from dlplugins.compiler.loop_ir import (
    Access,
    Accumulator,
    Apply,
    Buffer,
    Expr,
    Item,
    Literal,
    Loop,
    Store,
    Write,
)
from dlplugins.graph.spec import BOOL, DType, Shape

_BYTE: DType = np.dtype(np.uint8)

# What is in registers at one position: the accumulator, and what earlier stores wrote.
Known = dict[Expr, Vector]
Writer = Callable[[Vector, str], None]


def _align(code: Function, nbytes: int) -> str:
    return f"align {nbytes if code.module.is_aligned else 1}"


def read(code: Function, pointer: str, dtype: DType, width: int, changes: bool = False) -> Vector:
    stored, align = _BYTE if dtype == BOOL else dtype, _align(code, width * dtype.itemsize)
    load = f"load <{width} x {element_type(stored)}>, ptr {pointer}, {align}"
    name = code.effect(load) if changes else code.pure(load)
    return Vector(code, name, stored, width).astype(dtype)


def write(value: Vector, pointer: str, mode: Write = Write.SET) -> None:
    if mode is Write.ADD:
        value = read(value.code, pointer, value.dtype, value.width, changes=True) + value
    stored = value.astype(_BYTE) if value.dtype == BOOL else value
    align = _align(value.code, value.width * value.dtype.itemsize)
    value.code.do(f"store {stored}, ptr {pointer}, {align}")


def is_true(code: Function, pointer: str) -> str:
    """Tests a boolean in memory."""
    return code.effect(f"icmp ne i8 {code.effect(f'load i8, ptr {pointer}')}, 0")


@contextmanager
def turns(code: Function, loop: Loop[Item], pointer_to: Callable[[Buffer], str]) -> Iterator[str]:
    """Runs its block at each turn of a loop, if the loop's guard is true. Yields the counter."""
    guard = is_true(code, pointer_to(loop.guard)) if loop.guard else "true"
    with code.when(guard), code.loop(loop.length) as counter:
        yield counter


def moved_slices(
    code: Function, loop: Loop[Item], counter: str, pointer_to: Callable[[Buffer], str]
) -> Iterator[tuple[Buffer, str]]:
    """Each of a loop's slices, and where it starts at this turn."""
    for buffer, parent, stride, first, direction, slots in loop.slices:
        slot = code.pure(f"add i64 {code.pure(f'mul i64 {counter}, {direction}')}, {first}")
        if first + (loop.length - 1) * direction >= slots:
            slot = code.pure(f"urem i64 {slot}, {slots}")
        yield buffer, code.advance(pointer_to(parent), slot, stride * buffer.dtype.itemsize)


class Position(NamedTuple):
    """A pointer for each access, and the `width` positions along `axis` that a vector covers."""

    code: Function
    pointers: dict[Access, str]
    axis: int = 0
    width: int = 1
    across: tuple[int, int] | None = None
    """In a square tile: its other axis, and the row that this is."""

    def only(self, kept: Iterable[Access]) -> "Position":
        """With no other pointers, so that moving it writes no needless code."""
        return self._replace(pointers={each: self.pointers[each] for each in kept})

    def advanced(self, axis: int, counter: str, scale: int = 1) -> "Position":
        pointers = {
            each: self.code.advance(at, counter, scale * each.strides[axis] * each.dtype.itemsize)
            for each, at in self.pointers.items()
        }
        return self._replace(pointers=pointers)

    def shifted(self, shifts: dict[int, int]) -> "Position":
        def nbytes(access: Access) -> int:
            return access.dtype.itemsize * sum(n * access.strides[a] for a, n in shifts.items())

        pointers = {each: self.code.offset(at, nbytes(each)) for each, at in self.pointers.items()}
        return self._replace(pointers=pointers)

    @contextmanager
    def loops(self, extents: Shape, axes: Iterable[int]) -> Iterator["Position"]:
        position = self
        with ExitStack() as loops:
            for axis in axes:
                counter = loops.enter_context(self.code.loop(extents[axis]))
                position = position.advanced(axis, counter)
            yield position

    def value(self, expr: Expr, known: Known) -> Vector:
        if isinstance(expr, Apply):
            operands = [self.value(operand, known) for operand in expr.operands]
            if expr.function == "astype":
                return operands[0].astype(expr.dtype)
            return FUNCTIONS[expr.function](*operands)
        if isinstance(expr, Literal):
            return Vector.constant(self.code, expr.number, expr.dtype)
        if isinstance(expr, Accumulator) or expr in known:
            return known[expr]
        width = self.width if self.width > 1 and expr.varies(self.axis) else 1
        if expr.is_counter:
            return self._counted(expr, width)
        if width == 1 or expr.is_contiguous(self.axis):
            return read(self.code, self.address(expr, known), expr.dtype, width)
        if self.across and expr.is_contiguous(self.across[0]) and not expr.indices:
            return self._transposed(expr, *self.across)
        stored = _BYTE if expr.dtype == BOOL else expr.dtype
        element, vector = element_type(stored), Vector(self.code, "poison", stored, width)
        for lane in range(width):
            one = self.code.pure(f"load {element}, ptr {self.address(expr, known, lane)}, align 1")
            vector = vector.made(f"insertelement {vector}, {element} {one}, i32 {lane}")
        return vector.astype(expr.dtype)

    def _transposed(self, access: Access, axis: int, row: int) -> Vector:
        """Loads a square along the axis where it is contiguous, and turns it in registers.

        The other rows ask for the same loads and shuffles, and so find them made.
        """
        width, row = self.width, row % self.width
        corner = self.only([access]).shifted({axis: -row})
        lines = [
            read(self.code, corner.address(access, {}, lane), access.dtype, width)
            for lane in range(width)
        ]
        for bit in (1 << level for level in range(width.bit_length() - 1)):
            low = [lane - bit + width if lane & bit else lane for lane in range(width)]
            high = [lane + width if lane & bit else lane + bit for lane in range(width)]
            lines = [
                lines[at & ~bit].shuffled(high if at & bit else low, lines[at | bit])
                for at in range(width)
            ]
        return lines[row]

    def _counted(self, access: Access, width: int) -> Vector:
        """The counter starts at address 0, so a pointer into it tells the position."""
        code, stride = self.code, access.strides[self.axis] if width > 1 else 0
        address = code.pure(f"ptrtoint ptr {self.pointers[access]} to i64")
        first = Vector(code, code.pure(f"bitcast i64 {address} to <1 x i64>"), access.dtype, 1) >> 3
        lanes = ", ".join(f"i64 {lane * stride}" for lane in range(width))
        return first + Vector(code, f"<{lanes}>", access.dtype, width)

    def address(self, access: Access, known: Known, lane: int = 0) -> str:
        code, size = self.code, access.dtype.itemsize
        shift = lane and lane * access.strides[self.axis] * size
        pointer = code.offset(self.pointers[access], shift)
        for index, stride in access.indices:
            if index in known:
                position = known[index].lane(lane)
            else:
                at = self.address(index, known, lane)
                position = code.pure(f"load i64, ptr {at}, {_align(code, 8)}")
            pointer = code.advance(pointer, position, stride * size)
        return pointer

    def hoist(self, exprs: Iterable[Expr], looped: Sequence[int], written: set[Access]) -> None:
        """Evaluates the parts that no loop changes. Later uses then find them made."""

        def visit(expr: Expr) -> bool:
            if isinstance(expr, Apply):
                invariant = sum(map(visit, expr.operands)) == len(expr.operands)
            elif isinstance(expr, Access):
                invariant = not (expr in written or expr.indices or any(map(expr.varies, looped)))
            else:
                invariant = isinstance(expr, Literal)
            if invariant and (value := self.value(expr, {})).dtype == BOOL:
                value.as_mask()
            return invariant

        for expr in exprs:
            visit(expr)

    def store(
        self, stores: Sequence[Store], known: Known, writers: Mapping[Access, Writer]
    ) -> Vector | None:
        """Makes the stores, and gives the lanes in which a check failed, if there are checks.

        `writers` has the targets that are not written in the ordinary way.
        """
        failed: Vector | None = None
        for target, expr, mode in stores:
            value = self.value(expr, known)
            if mode is Write.FLAG:
                failed = value if failed is None else failed | value
                continue
            known[target] = value
            if mode is Write.LOCAL:
                continue
            value = value.widened(self.width)
            if target in writers:
                writers[target](value, self.address(target, known))
            elif self.width == 1 or target.is_contiguous(self.axis):
                write(value, self.address(target, known), mode)
            else:
                for lane in range(self.width):
                    write(value.shuffled([lane]), self.address(target, known, lane), mode)
        return failed
