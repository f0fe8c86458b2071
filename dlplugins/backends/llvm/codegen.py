"""A position in a nest, and the evaluation of expressions and stores there, a vector at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeGuard, cast

import numpy as np

from dlplugins.backends.llvm.builder import Function, Number
from dlplugins.backends.llvm.functions import FUNCTIONS
from dlplugins.backends.llvm.memory import (
    alignment,
    is_true,
    lane_mask,
    read,
    stored_type,
    write,
)
from dlplugins.backends.llvm.vectors import Vector, element_type
from dlplugins.compiler.loop_ir import (
    BFLOAT16,
    STATUS,
    Access,
    Accumulator,
    Apply,
    Buffer,
    Expr,
    Item,
    Literal,
    Loop,
    SizeValue,
    Store,
    Write,
)
from dlplugins.graph.sizes import never_above, varies
from dlplugins.graph.spec import BOOL, INT64, DType, Shape

# What is in registers at one position: the accumulator, and what earlier stores wrote.
Known = dict[Expr, Vector]
Writer = Callable[[Vector, str], None]


@contextmanager
def turns(code: Function, loop: Loop[Item], pointer_to: Callable[[Buffer], str]) -> Iterator[str]:
    """Runs its block at each turn of a loop that its guard allows. Yields the counter."""
    if loop.is_while and (guard := loop.guard):

        def goes_on() -> str:
            status = code.effect(f"load i64, ptr {pointer_to(STATUS)}")
            is_sound = code.effect(f"icmp eq i64 {status}, 0")
            return code.effect(f"and i1 {is_true(code, pointer_to(guard))}, {is_sound}")

        with code.repeated(goes_on):
            yield "0"
        return
    is_taken, count = "true", cast(Number, loop.length)
    if loop.guard and loop.guard.dtype == BOOL:
        is_taken = is_true(code, pointer_to(loop.guard))
    elif loop.guard:
        count = code.effect(f"load i64, ptr {pointer_to(loop.guard)}")
    with code.when(is_taken), code.loop(count) as counter:
        yield counter


def moved_slices(
    code: Function, loop: Loop[Item], counter: str, pointer_to: Callable[[Buffer], str]
) -> Iterator[tuple[Buffer, str]]:
    """Each of a loop's slices, and where it starts at this turn."""
    for buffer, parent, stride, first, direction, slots, period in loop.slices:
        turn = counter if period == 1 else code.integer("udiv", counter, period)
        slot = code.integer("add", code.integer("mul", turn, direction), first)
        if not never_above(first + (loop.length - 1) * direction + 1, slots):
            slot = code.integer("urem", slot, slots)
        yield buffer, code.advance(pointer_to(parent), slot, stride * buffer.dtype.itemsize)


def _is_narrowed_counter(expr: Expr, dtype: DType) -> TypeGuard[Access]:
    """Counting in the narrow type wraps as a cast would, and takes half the vectors."""
    return (
        isinstance(expr, Access) and expr.is_counter and dtype.kind in "iu" and dtype.itemsize == 4
    )


class Position(NamedTuple):
    """A pointer for each access, and the `width` positions along `axis` that a vector covers."""

    code: Function
    pointers: dict[Access, str]
    axis: int = 0
    width: int = 1
    across: tuple[int, int] | None = None
    """In a square tile: its other axis, and the row that this is."""
    limits: tuple[Access, ...] = ()
    valid: str | None = None
    """At a ragged end, how many of the lanes lie before it."""

    def only(self, kept: Iterable[Access]) -> "Position":
        """With no other pointers, so that moving it writes no needless code."""
        return self._replace(pointers={each: self.pointers[each] for each in (*kept, *self.limits)})

    def left(self, limit: Access) -> str:
        return self.code.pure(f"ptrtoint ptr {self.pointers[limit]} to i64")

    def room(self, axis: int, extent: int) -> Number:
        """How many of the next `extent` positions along an axis lie before every limit."""
        code, room = self.code, cast(Number, extent)
        for limit in self.limits:
            if step := -limit.strides[axis]:
                left = self.left(limit)
                if step != 1:
                    left = code.integer("sdiv", code.integer("add", left, step - 1), step)
                room = code.least(room, left)
        return room

    def clamped(self, axis: int, shift: int, room: Number) -> "Position":
        """Moves along an axis, but no further than the last of the `room` positions there."""
        if not isinstance(room, str) or not shift:
            return self.shifted({axis: shift})
        return self.advanced(axis, self.code.least(shift, self.code.integer("sub", room, 1)))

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
                counter = loops.enter_context(self.code.loop(position.room(axis, extents[axis])))
                position = position.advanced(axis, counter)
            yield position

    def value(self, expr: Expr, known: Known) -> Vector:
        if isinstance(expr, Apply):
            if expr.function == "astype" and _is_narrowed_counter(
                counter := expr.operands[0], expr.dtype
            ):
                return self._counted(counter, self._width_of(counter), expr.dtype)
            operands = [self.value(operand, known) for operand in expr.operands]
            if expr.function == "astype":
                return operands[0].astype(expr.dtype)
            return FUNCTIONS[expr.function](*operands)
        if isinstance(expr, Literal) and expr.dtype == BFLOAT16:
            bits = expr._replace(dtype=np.dtype(np.uint16))
            return self.value(bits, known).view(BFLOAT16)
        if isinstance(expr, Literal):
            return Vector.constant(self.code, expr.number, expr.dtype)
        if isinstance(expr, SizeValue):
            return self._scalar(self.code.number(expr.size))
        if isinstance(expr, Accumulator) or expr in known:
            return known[expr]
        width = self._width_of(expr)
        if expr.is_counter:
            return self._counted(expr, width, INT64)
        if width == 1 or expr.is_contiguous(self.axis):
            valid = self.valid if width > 1 else None
            return read(self.code, self.address(expr, known), expr.dtype, width, valid=valid)
        if self.across and self.is_transposed(expr):
            return self._transposed(expr, *self.across)
        stored = stored_type(expr.dtype)
        element, vector = element_type(stored), Vector(self.code, "poison", stored, width)
        for lane in range(width):
            one = self.code.pure(f"load {element}, ptr {self.address(expr, known, lane)}, align 1")
            vector = vector.made(f"insertelement {vector}, {element} {one}, i32 {lane}")
        return vector.astype(expr.dtype)

    def _width_of(self, load: Access) -> int:
        """A stage of single numbers may have no axis at all."""
        return self.width if self.width > 1 and load.varies(self.axis) else 1

    def _scalar(self, number: Number) -> Vector:
        return Vector(self.code, self.code.pure(f"bitcast i64 {number} to <1 x i64>"), INT64, 1)

    def is_transposed(self, load: Access) -> bool:
        """Whether it runs across this square tile."""
        is_strided = load.varies(self.axis) and not load.is_contiguous(self.axis)
        is_across = self.across is not None and load.is_contiguous(self.across[0])
        return is_strided and is_across and not (load.indices or load.is_counter)

    def _transposed(self, access: Access, axis: int, row: int) -> Vector:
        """Loads a square along the axis where it is contiguous, and turns it in registers.

        The other rows ask for the same loads and shuffles, and so find them made.
        """
        width, row = self.width, row % self.width
        corner = self.only([access]).shifted({axis: -row})
        valid = room if isinstance(room := corner.room(axis, width), str) else None
        lines = [
            read(self.code, corner.address(access, {}, lane), access.dtype, width, valid=valid)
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

    def _counted(self, access: Access, width: int, dtype: DType) -> Vector:
        """The counter starts at address 0, so a pointer into it tells the position."""
        code, stride = self.code, access.strides[self.axis] if width > 1 else 0
        first = (self._scalar(self.left(access)) >> 3).astype(dtype)
        step = 1 if varies(stride) else stride
        steps = (np.arange(width) * step).astype(dtype)
        lanes = ", ".join(f"{element_type(dtype)} {each}" for each in steps)
        ramp = Vector(code, f"<{lanes}>", dtype, width)
        return first + (
            ramp if step == stride else ramp * self._scalar(code.number(stride)).astype(dtype)
        )

    def _lane(self, lane: int) -> Number:
        """One past a ragged end stands for the last before it."""
        if self.valid is None:
            return lane
        return self.code.least(lane, self.code.integer("sub", self.valid, 1))

    def address(self, access: Access, known: Known, lane: int | None = None) -> str:
        """Of one lane, or else of the whole vector."""
        code, size, pointer = self.code, access.dtype.itemsize, self.pointers[access]
        taken = 0 if lane is None else self._lane(lane)
        if isinstance(taken, str):
            pointer = code.advance(pointer, taken, access.strides[self.axis] * size)
        elif taken:
            pointer = code.offset(pointer, taken * access.strides[self.axis] * size)
        for index, stride in access.indices:
            if index in known:
                position = known[index].lane(taken)
            else:
                at = self.address(index, known, lane)
                position = code.pure(f"load i64, ptr {at}, {alignment(code, 8)}")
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
                invariant = isinstance(expr, Literal | SizeValue)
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
                write(value, self.address(target, known), mode, self.valid)
            else:
                for lane in range(self.width):
                    with self.code.when(self._has(lane)):
                        write(value.shuffled([lane]), self.address(target, known, lane), mode)
        if failed is None or self.valid is None:
            return failed
        return failed & lane_mask(self.code, self.width, self.valid)

    def _has(self, lane: int) -> str:
        return "true" if self.valid is None else self.code.integer("icmp slt", lane, self.valid)
