"""Merges stages that share their rows into one loop over blocks of rows.

A block then passes through all of them while it is in one core's cache, or one GPU block's
shared memory, with no barrier between blocks.
A scan whose rows never meet joins whole, so that threads do not wait for each other at each turn.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from toolz import partitionby

from dlplugins.compiler.dependences import Unit, span_within, user_counts, work
from dlplugins.compiler.loop_ir import (
    LIMIT,
    Access,
    Barrier,
    Buffer,
    Loop,
    MemorySpace,
    Rewriter,
    Slice,
    Stage,
    Statement,
    Write,
)
from dlplugins.compiler.loop_transforms import canonical
from dlplugins.graph.sizes import Size, ceil_div, divides, hint, long_division, never_above

_MOST_ATTEMPTS = 24
_LEAST_JOINED_WORK = 1 << 21
_LARGEST_HASTENED = 1 << 20


class Cut(NamedTuple):
    """Blocks that each take `part` of a `whole`. If that varies, the last block may be ragged."""

    whole: int
    part: int = 1

    @property
    def blocks(self) -> int:
        return ceil_div(self.whole, self.part)

    def fits(self, extent: int) -> bool:
        return divides(self.whole, extent)

    def share(self, extent: int) -> int:
        """What one block takes of an extent that it fits."""
        return extent // self.whole * self.part

    def period(self, share: int) -> int:
        """What all the blocks take together."""
        return share // self.part * self.whole


class Blocking(Protocol):
    """A backend's choice of how to cut rows into blocks."""

    def count(self, stage: Stage, axis: int, in_loop: bool) -> int | None:
        """The best number of blocks along a stage's outermost axis."""

    def admits(self, stage: Stage, axis: int, count: int, in_loop: bool) -> bool:
        """Whether the stage does well in that many blocks."""

    def allows_stripes(self, nbytes: int) -> bool:
        """Whether blocks may take turns through a buffer, with this much each."""

    def repays(self, members: Sequence[Unit], count: int) -> bool:
        """Whether merging these into that many blocks is worth it."""


def merge_rows(statements: Sequence[Statement], blocking: Blocking) -> list[Statement]:
    """Blocks follow from shapes alone, so that no result depends on the number of threads."""
    return _merged(statements, user_counts(statements), blocking)


def _merged(
    statements: Sequence[Statement], users: Counter[Buffer], blocking: Blocking
) -> list[Statement]:
    done: list[Statement] = []
    statements = [_with_rows_joined(each, blocking) for each in statements]
    runs = partitionby(lambda each: isinstance(each, Barrier), statements)
    pending = [list(map(Unit, run)) for run in runs][::-1]
    tried: set[Unit] = set()
    while pending:
        run = pending.pop()
        if split := _first_group(run, users, blocking, tried):
            pending += split[::-1]
            continue
        for statement in (unit.statement for unit in run):
            if isinstance(statement, Loop) and not statement.parallel:
                statement = statement.with_body(_merged(statement.body, users, blocking))
            done.append(statement)
    return done


def _with_rows_joined(statement: Statement, blocking: Blocking) -> Statement:
    """A few long sequences make poor blocks, but their positions, taken together, make good ones."""
    if not isinstance(statement, Stage) or hint(work(statement)) < _LEAST_JOINED_WORK:
        return statement
    axis = _outermost_axis(statement)
    is_cut = axis is None or blocking.count(statement.hinted, axis, False)
    return statement if is_cut else canonical(statement)


def _first_group(
    run: list[Unit], users: Counter[Buffer], blocking: Blocking, tried: set[Unit]
) -> list[list[Unit]] | None:
    """Grows a group from a costly unit. Gives the units before it, the group, and those after."""
    seeds = [unit for unit in run if unit.is_divisible and unit.stages and unit not in tried]
    for seed in sorted(seeds, key=lambda unit: -unit.work)[:_MOST_ATTEMPTS]:
        stage = max(seed.stages, key=lambda stage: hint(work(stage)))
        axis = _outermost_axis(stage)
        if axis is not None and (count := blocking.count(stage.hinted, axis, bool(seed.slices))):
            division = _Division(run, _cut(stage, axis, count), blocking)
            if division.grow_from(seed, stage, axis):
                before, members, after = division.ordered()
                stages = sum(len(member.stages) for member in members)
                if stages > 1 and blocking.repays(members, count):
                    return [before, [Unit(division.loop(members, users))], after]
        tried.add(seed)
    return None


def _cut(stage: Stage, axis: int, count: int) -> Cut:
    """Into `count` blocks, or else into blocks as large as those would be at the hint."""
    extent = stage.extents[axis]
    if not isinstance(extent, Size):
        return Cut(count)
    factor = math.gcd(*extent.terms.values())
    return Cut(extent // factor, max(hint(extent // factor) // count, 1))


def _outermost_axis(stage: Stage) -> int | None:
    strides = stage.stores[0].target.strides
    axes = [axis for axis in range(stage.rank) if stage.extents[axis] != 1 and strides[axis]]
    return max(axes, key=lambda axis: abs(hint(strides[axis])), default=None)


def first_block(stage: Stage, axis: int, cut: Cut) -> Stage:
    pieces = stage.split(axis, 1, cut.share(stage.extents[axis]))
    return pieces.permuted([each for each in range(len(pieces.extents)) if each != axis])


class _Uses(NamedTuple):
    """The buffers of some units."""

    touched: set[Buffer]
    written: set[Buffer]

    def add(self, unit: Unit) -> None:
        self.touched.update(unit.touched)
        self.written.update(unit.written)


class _Division:
    """Finds the axis of each stage along which the blocks use separate parts of every buffer."""

    def __init__(self, run: list[Unit], cut: Cut, blocking: Blocking) -> None:
        self._run, self._cut, self._blocking = run, cut, blocking
        self._axes: dict[int, int] = {}
        self._spans: dict[Buffer, int] = {}
        """For each buffer that is written, or walked by a loop: how far apart its blocks lie."""
        self._members: dict[Unit, None] = {}
        self._written = set().union(*(unit.written for unit in run))

    def grow_from(self, seed: Unit, stage: Stage, axis: int) -> bool:
        if not self._admit(seed, {id(stage): axis}):
            return False
        at, count = self._run.index(seed), 0
        while count < (count := len(self._members)):
            self._grow_along(self._run[at:])
            self._grow_along(self._run[at::-1])
        return True

    def _grow_along(self, units: Sequence[Unit]) -> None:
        """What is cut off from the group by a unit that cannot join is not tried."""
        joined, beyond, spans = _Uses(set(), set()), _Uses(set(), set()), self._spans
        for unit in units:
            if unit in self._members:
                joined.add(unit)
            elif unit.conflicts(*beyond):
                beyond.add(unit)
            elif unit.is_divisible and any(map(spans.get, unit.touched)) and self._admit(unit, {}):
                joined.add(unit)
            elif unit.conflicts(*joined):
                beyond.add(unit)

    def _admit(self, unit: Unit, axes: dict[int, int]) -> bool:
        spans = {buffer: self._spans[buffer] for buffer in unit.touched if buffer in self._spans}
        waiting = list(unit.stages)
        while waiting:
            found = [(each, axes.get(id(each), self._axis(each, unit, spans))) for each in waiting]
            waiting = [stage for stage, axis in found if axis is None]
            if len(waiting) == len(found):
                return False
            for stage, axis in found:
                if axis is not None and not self._claim(stage, axis, unit, spans):
                    return False
                axes |= {} if axis is None else {id(stage): axis}
        for piece in unit.slices.values():
            span = spans.get(unit.root(piece.buffer))
            if span and not divides(self._cut.period(span), piece.stride):
                return False
        self._spans |= spans
        self._members[unit] = None
        self._axes |= axes
        return True

    def _span(self, stage: Stage, access: Access, axis: int) -> int:
        return access.strides[axis] * self._cut.share(stage.extents[axis])

    def _axis(self, stage: Stage, unit: Unit, spans: dict[Buffer, int]) -> int | None:
        for access in stage.in_memory:
            if span := spans.get(unit.root(access.buffer)):
                for axis, extent in enumerate(stage.extents[: stage.rank]):
                    if self._cut.fits(extent) and self._span(stage, access, axis) == span:
                        return axis
        return None

    def _claim(self, stage: Stage, axis: int, unit: Unit, spans: dict[Buffer, int]) -> bool:
        if not self._blocking.admits(stage.hinted, axis, hint(self._cut.blocks), bool(unit.slices)):
            return False
        for access in stage.in_memory:
            root, span = unit.root(access.buffer), self._span(stage, access, axis)
            is_written = root in unit.written
            if root not in self._written and access.buffer not in unit.slices:
                continue
            if (
                never_above(1, span)
                and not access.indices
                and self._stays_in_block(stage, access, axis, span)
            ):
                if spans.setdefault(root, span) != span:
                    return False
            elif is_written or (span and access.buffer in unit.slices) or spans.setdefault(root, 0):
                return False
        return True

    def _stays_in_block(self, stage: Stage, access: Access, axis: int, span: int) -> bool:
        """Whole rounds of all the blocks, such as the time axis of a stack, do not count."""
        period, nbytes = self._cut.period(span), hint(span) * access.dtype.itemsize
        if hint(access.buffer.size) > hint(period) and not self._blocking.allows_stripes(nbytes):
            return False
        extents = list(stage.extents)
        extents[axis] = self._cut.share(extents[axis])
        reached = span_within(tuple(extents), access, period)
        return never_above(0, reached.start) and never_above(reached.stop, span)

    def ordered(self) -> tuple[list[Unit], list[Unit], list[Unit]]:
        """Each unit goes before the group, in it, or, if it must follow something in it, after."""
        lists: tuple[list[Unit], list[Unit], list[Unit]] = [], [], []
        uses = [_Uses(set(), set()) for _ in lists]
        waiting = len(self._members)
        for unit in self._run:
            # Made early, a large result would only take up memory for longer.
            stays_late = not waiting and any(
                hint(b.nbytes) > _LARGEST_HASTENED for b in unit.written
            )
            waiting -= unit in self._members
            if stays_late or unit.conflicts(*uses[2]):
                side = 2
            else:
                side = 1 if unit in self._members else 2 if unit.conflicts(*uses[1]) else 0
            lists[side].append(unit)
            uses[side].add(unit)
        return lists

    def loop(self, members: Sequence[Unit], users: Counter[Buffer]) -> Statement:
        blocks = _Blocks(members, users, self._cut)

        def block_of(statement: Statement, unit: Unit) -> Statement:
            if isinstance(statement, Stage):
                return block_of_stage(statement, unit)
            assert isinstance(statement, Loop), "a unit that holds a call is not divisible"
            slices = [
                piece if piece.parent in unit.slices else blocks.slice(piece, self._spans)
                for piece in statement.slices
            ]
            body = [block_of(each, unit) for each in statement.body]
            return replace(statement, slices=slices, body=body)

        def block_of_stage(stage: Stage, unit: Unit) -> Stage:
            axis = self._axes[id(stage)]
            kept = {*unit.slices, *(target.buffer for target in stage.targets(Write.LOCAL))}
            rewriter = Rewriter(
                lambda x: x if x.buffer in kept else blocks.access(x, self._span(stage, x, axis))
            )
            block, extent = first_block(rewriter.stage(stage), axis, self._cut), stage.extents[axis]
            if self._cut.part == 1:
                return block
            return block.limited(axis, extent, blocks.part(LIMIT, -self._cut.share(extent)))

        body = [block_of(unit.statement, unit) for unit in members]
        return Loop(self._cut.blocks, blocks.slices, body, parallel=True)


class _Blocks:
    """Each block's part of every buffer: a slice, or scratch if nothing outside the loop uses it."""

    def __init__(self, members: Sequence[Unit], users: Counter[Buffer], cut: Cut) -> None:
        inside = user_counts(unit.statement for unit in members)
        written = set().union(*(unit.written for unit in members))
        temporaries = (buffer for buffer in written if buffer.space is MemorySpace.ARENA)
        self._private = {buffer for buffer in temporaries if inside[buffer] == users[buffer]}
        self._walked = [piece for unit in members for piece in unit.slices.values()]
        self._cut = cut
        self._parts: dict[tuple[Buffer, int], Buffer] = {}
        self.slices: list[Slice] = []

    def part(self, buffer: Buffer, span: int) -> Buffer:
        if span and (buffer, span) not in self._parts:
            period = self._cut.period(span)
            strides = {piece.stride for piece in self._walked if piece.parent is buffer}
            is_carry = buffer.size == 2 * period and strides == {period}
            if buffer in self._private and (buffer.size == period or is_carry):
                part = Buffer(span * (1 + is_carry), buffer.dtype, MemorySpace.SCRATCH)
            else:
                space = buffer.space if buffer.space is MemorySpace.COUNTER else MemorySpace.SLICE
                part = Buffer(buffer.size, buffer.dtype, space)
                self.slices.append(Slice(part, buffer, span, 0, 1, self._cut.blocks))
            self._parts[buffer, span] = part
        return self._parts.get((buffer, span), buffer)

    def _closed_up(self, distance: int, span: int) -> int:
        """In scratch, the other blocks' parts do not lie between a block's own."""
        sign = -1 if hint(distance) < 0 else 1
        periods, rest = long_division(sign * distance, self._cut.period(span))
        return sign * (periods * span + rest)

    def access(self, access: Access, span: int) -> Access:
        part = self.part(access.buffer, span)
        if part is access.buffer or part.space is not MemorySpace.SCRATCH:
            return access._replace(buffer=part)
        strides = tuple(self._closed_up(stride, span) for stride in access.strides)
        return Access(part, self._closed_up(access.offset, span), strides, access.indices)

    def slice(self, piece: Slice, spans: dict[Buffer, int]) -> Slice:
        moved = self.access(Access(piece.parent, piece.stride, ()), spans.get(piece.parent, 0))
        return piece._replace(parent=moved.buffer, stride=moved.offset)
