"""The lowering of operations that hold programs: branches and loops."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from dlplugins.compiler import loop_ir as ir
from dlplugins.compiler.lazy import Lazy, footprint
from dlplugins.compiler.lowering.builder import Builder, access_of, applied, new_buffer
from dlplugins.compiler.narrow import decoded_by, widened
from dlplugins.graph.op import Op
from dlplugins.graph.program import Program
from dlplugins.graph.spans import span
from dlplugins.graph.spec import INT64, Bundle, Shape, Spec
from dlplugins.ops import blocks, branches, indexing, loops, repeats, shapes

if TYPE_CHECKING:
    from dlplugins.compiler.lowering.program import Lowering

Results = tuple[Lazy, ...]
_Loop = ir.Loop[ir.Statement]
_USUAL_TURNS = 16


def cond(build: "Lowering", spec: Bundle, test: Lazy, *given: Lazy, **sides: Program) -> Results:
    inputs, outputs = list(map(build.computed, given)), list(map(new_buffer, spec.parts))
    test = build.in_memory(test)
    guards = [test, build.in_memory(Lazy((), applied("invert", test.expr)))]
    for guard, side in zip(guards, (sides["then"], sides["otherwise"]), strict=True):
        body = build.nested(side, inputs, outputs)
        build.statements.append(ir.Loop(1, body=body, guard=access_of(guard).buffer))
    return tuple(outputs)


def _row(loop: _Loop, stack: Lazy, first: int, direction: int, slots: int) -> Lazy:
    """The row of a dense stack that a turn is at."""
    row = new_buffer(Spec(stack.shape[1:], stack.expr.dtype), ir.MemorySpace.SLICE)
    buffer, parent = access_of(row).buffer, access_of(stack).buffer
    loop.slices.append(ir.Slice(buffer, parent, buffer.size, first, direction, slots))
    return row


def _block(loop: _Loop, stack: Lazy, grid: Shape) -> Lazy:
    """The block of a strided stack that a turn is at, counting through the grid in C order."""
    buffer, offset, strides, _ = access_of(stack)
    shape, within = stack.shape[len(grid) :], strides[len(grid) :]
    size = footprint(ir.Access(buffer, 0, within), shape)
    for axis, extent in enumerate(grid):
        if stack.shape[axis] != 1 and strides[axis]:
            parent, buffer = buffer, ir.Buffer(size, buffer.dtype, ir.MemorySpace.SLICE)
            period = math.prod(grid[axis + 1 :])
            loop.slices.append(ir.Slice(buffer, parent, strides[axis], 0, 1, extent, period))
    return Lazy(shape, ir.Access(buffer, offset, within))


class _Carries:
    """Where a loop's carries are read, written and left. A turn never writes what it reads."""

    def __init__(self, build: Builder, loop: _Loop) -> None:
        self._build, self._loop = build, loop
        self.read: list[Lazy] = []
        self.written: list[Lazy] = []
        self.left: list[Lazy] = []
        self._starting, self._ending, self._leaving = Builder(), Builder(), Builder()

    def _add(self, read: Lazy, written: Lazy, left: Lazy) -> None:
        self.read.append(read)
        self.written.append(written)
        self.left.append(left)

    def add_swapped(self, start: Lazy, spec: Spec) -> None:
        """It has two slots that change roles."""
        pair, loop = new_buffer(Spec((2, *spec.shape), spec.dtype)), self._loop

        def slot(at: int) -> Lazy:
            one = pair.selected(shapes.along(pair.shape, 0, span(at, 1)))
            return one.permuted(tuple(range(1, len(pair.shape))))

        self._build.copy(start, slot(0))
        self._add(_row(loop, pair, 0, 1, 2), _row(loop, pair, 1, 1, 2), slot(loop.length % 2))

    def add_copied(self, start: Lazy, spec: Spec) -> None:
        """It is copied back after each turn. So a number can stay in a register, and coalescing
        can have an array changed in place.
        """
        now, following, last = (new_buffer(spec) for _ in range(3))
        self._starting.copy(self._build.computed(start), now)
        self._ending.copy(following, now)
        self._leaving.copy(now, last)
        self._add(now, following, last)

    def emit(self, body: list[ir.Statement]) -> None:
        self._loop.body = body + self._ending.as_block()
        looping = [self._loop] if self._loop.length else []
        self._build.statements += [*self._starting.as_block(), *looping, *self._leaving.as_block()]


def _is_patched(body: Program, carry: int) -> bool:
    """Whether a turn changes only some rows of a carry, if any."""
    slot = body.outputs[carry]
    while body.instructions[slot][0] in (shapes.reshape, *indexing.ROW_UPDATES):
        slot = body.instructions[slot][1][0]
    return slot == body.input_slots[carry] != body.outputs[carry]


def scan(
    build: "Lowering",
    spec: Bundle,
    *given: Lazy,
    body: Program,
    carries: int,
    sequences: int,
    length: int,
    reverse: bool,
) -> Results:
    loop: _Loop = ir.Loop(length)
    order, held = (length - 1, -1, length) if reverse else (0, 1, length), _Carries(build, loop)
    for at, part in enumerate(spec.parts[:carries]):
        is_copied = part.size == 1 or _is_patched(body, at)
        (held.add_copied if is_copied else held.add_swapped)(given[at], part)
    stacks = [new_buffer(each) for each in spec.parts[carries:]]
    rows = [_row(loop, build.dense(x), *order) for x in given[carries : carries + sequences]]
    inputs = [*held.read, *rows, *map(build.computed, given[carries + sequences :])]
    outputs = held.written + [_row(loop, stack, *order) for stack in stacks]
    held.emit(build.nested(body, inputs, outputs) if length else [])
    return (*held.left, *stacks)


def repeat(build: "Lowering", spec: Bundle, *given: Lazy, body: Program) -> Results:
    loop: _Loop = ir.Loop(_USUAL_TURNS, is_while=True)
    held = _Carries(build, loop)
    for start, part in zip(given, spec.parts, strict=False):
        held.add_copied(start, part)
    loop.guard = access_of(held.read[0]).buffer
    inputs = [*held.read, *map(build.computed, given[len(spec.parts) :])]
    held.emit(build.nested(body, inputs, held.written))
    loop.body.append(ir.Barrier([loop.guard]))  # The loop reads it again after each turn.
    return tuple(held.left)


def _inputs(
    build: Builder, loop: _Loop, grid: Shape, given: Sequence[Lazy], blocked: int
) -> list[Lazy]:
    def walked(stack: Lazy) -> Lazy:
        for entry in decoded_by(stack.expr, "widen"):
            block = walked(Lazy(stack.shape, entry))
            return Lazy(block.shape, widened(block.expr))
        return _block(loop, build.addressable(stack), grid)

    return [*map(walked, given[:blocked]), *map(build.computed, given[blocked:])]


def map_blocks(
    build: "Lowering", spec: Bundle, *given: Lazy, body: Program, grid: Shape, blocked: int
) -> Results:
    count, stacks = math.prod(grid), list(map(new_buffer, spec.parts))
    loop: _Loop = ir.Loop(count, parallel=count != 1)
    inputs = _inputs(build, loop, grid, given, blocked)
    loop.body = build.nested(body, inputs, [_block(loop, stack, grid) for stack in stacks])
    build.statements += [loop] if count else []
    return tuple(stacks)


def fold_blocks(
    build: "Lowering", spec: Bundle, count: Lazy, *given: Lazy, body: Program, blocked: int
) -> Results:
    rest, turns = (
        given[len(spec.parts) :],
        build.in_memory(Lazy((), ir.converted(count.expr, INT64))),
    )
    loop: _Loop = ir.Loop(rest[0].shape[0], guard=access_of(turns).buffer)
    held = _Carries(build, loop)
    for start, part in zip(given, spec.parts, strict=False):
        held.add_copied(start, part)
    inputs = held.read + _inputs(build, loop, (loop.length,), rest, blocked)
    held.emit(build.nested(body, inputs, held.written))
    return tuple(held.left)


RULES: dict[Op, Callable[..., Results]] = {
    branches.cond_op: cond,
    loops.scan_op: scan,
    repeats.repeat_op: repeat,
    blocks.map_op: map_blocks,
    blocks.fold_op: fold_blocks,
}
