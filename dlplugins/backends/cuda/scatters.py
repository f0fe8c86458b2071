"""Writes a scatter. Each row of its result has one owner, which looks through all the picks.

So sums are made in order, and repeat to the bit, as atomic additions would not.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from dlplugins.backends.cuda.mapping import Nest, scatter_groups
from dlplugins.backends.cuda.target import WARP
from dlplugins.backends.cuda.threads import Index, ballot, counting, located, prefetch
from dlplugins.backends.llvm.builder import Function
from dlplugins.backends.llvm.codegen import Position
from dlplugins.backends.llvm.memory import read, write
from dlplugins.backends.llvm.vectors import Variable, Vector
from dlplugins.compiler.loop_ir import Access, Write, accesses
from dlplugins.graph.spec import INT64

_PICKS_AHEAD = 8 * WARP


def emit_scatter(nest: Nest, start: Position, thread: Index, first_warp: Index) -> None:
    """The lanes of a warp look at a run of picks, and then take a column each of those that it owns."""
    code, stage, (warps,) = start.code, nest.stage, nest.groups
    ((target, value, mode),) = stage.stores
    pieces, picked, across = scatter_groups(stage)
    picks, looks, columns = picked.size, picked.tasks, across.size
    owners = warps.size // (pieces.size * across.tasks)
    warp, lane = first_warp.plus(thread.over(WARP)), thread.modulo(WARP)
    piece, owner, run = warp.digits([pieces.size, owners, across.tasks])
    start = located(start, stage.extents, pieces.axes, piece)

    def at(pick: Index, column: Index) -> Position:
        position = located(start, stage.extents, picked.axes, pick.clamped(picks))
        return located(position, stage.extents, across.axes, column.clamped(columns))

    corner, total = run.times(WARP), _RunningSum(code, target)
    is_working = thread.is_under(nest.threads), warp.is_under(warps.size)
    with code.when(*is_working), code.loop(looks) as look:
        first = counting(code, look, looks).times(WARP)
        pick = first.plus(lane)
        for index, _ in target.indices:
            prefetch(code, at(pick.plus(_PICKS_AHEAD), corner).address(index, {}))
        seen = at(pick, corner)
        is_owned = code.pure(f"icmp eq i32 {_owner(seen, target, owners)}, {owner.in_bits(32)}")
        is_owned = code.pure(f"and i1 {is_owned}, {pick.is_under(picks)}")
        with code.when(is_owned):
            for load in (target, *accesses(value)):
                if not load.is_counter:
                    prefetch(code, seen.address(load, {}))
        owned = ballot(code, is_owned)
        with _each_bit(code, owned) as bit, code.when(corner.plus(lane).is_under(columns)):
            position = at(first.plus(bit), corner.plus(lane))
            address, term = position.address(target, {}), position.value(value, {})
            write(total.after(address, term) if mode is Write.ADD else term, address)


class _RunningSum:
    """The element that a thread last added to, kept so that a row picked often waits for no load."""

    def __init__(self, code: Function, target: Access) -> None:
        self._address = code.variable("ptr")
        code.do(f"store ptr null, ptr {self._address}")
        self._value = Variable(Vector.constant(code, 0, target.dtype))

    def after(self, address: str, term: Vector) -> Vector:
        code, dtype = term.code, term.dtype
        last = code.effect(f"load ptr, ptr {self._address}")
        with code.when(code.effect(f"icmp ne ptr {last}, {address}")):
            self._value.set(read(code, address, dtype, 1, changes=True))
        total = self._value.get() + term
        self._value.set(total)
        code.do(f"store ptr {address}, ptr {self._address}")
        return total


@contextmanager
def _each_bit(code: Function, bits: str) -> Iterator[Index]:
    """Runs its block for the position of each one that is set, lowest first."""
    waiting = code.variable("i32")
    code.do(f"store i32 {bits}, ptr {waiting}")

    def left() -> str:
        return code.effect(f"load i32, ptr {waiting}")

    with code.repeated(lambda: code.effect(f"icmp ne i32 {left()}, 0")):
        bits = left()
        rest = code.effect(f"and i32 {bits}, {code.effect(f'sub i32 {bits}, 1')}")
        code.do(f"store i32 {rest}, ptr {waiting}")
        lowest = code.module.intrinsic("i32", "cttz.i32", f"i32 {bits}", "i1 true")
        yield Index(code, code.effect(lowest), WARP)


def _owner(position: Position, target: Access, owners: int) -> str:
    """Any function of the indices would do. Counting rows in order spreads them evenly."""
    smallest = min((abs(stride) for _, stride in target.indices if stride), default=1)
    row = Vector.constant(position.code, 0, INT64)
    for index, stride in target.indices:
        row = row + position.value(index, {}) * (abs(stride) // smallest)
    return row.astype("u4").binary("urem", owners).lane(0)
