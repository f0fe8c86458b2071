"""Merges stages that share their rows into one loop over blocks of rows.

A block then passes through all of them while it is in one core's cache, or one GPU block's
shared memory, with no barrier between blocks.
A scan whose rows never meet joins whole, so that threads do not wait for each other at each step.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

from dlplugins.compiler.dependences import Unit, span_within, work
from dlplugins.compiler.loop_ir import (
    Access,
    Buffer,
    Loop,
    MemorySpace,
    Slice,
    Stage,
    Write,
    all_steps,
)

_MOST_ATTEMPTS = 24
_LARGEST_HASTENED = 1 << 20


class Blocking(Protocol):
    """What suits a machine."""

    def count(self, stage: Stage, axis: int, in_loop: bool) -> int | None:
        """The best number of blocks along a stage's outermost axis."""

    def admits(self, stage: Stage, axis: int, count: int, in_loop: bool) -> bool:
        """Whether the stage does well in that many blocks."""

    def allows_stripes(self, nbytes: int) -> bool:
        """Whether blocks may take turns through a buffer, with this much each."""

    def repays(self, members: Sequence[Unit], count: int) -> bool: ...


def merge_rows(steps: Sequence[Any], blocking: Blocking) -> list[Any]:
    """Blocks follow from shapes alone, so that no result depends on the number of threads."""
    users: Counter[Buffer] = Counter()
    for step in all_steps(steps):
        users.update(set(step.buffers()))
    return _merged(steps, users, blocking)


def _merged(steps: Sequence[Any], users: Counter[Buffer], blocking: Blocking) -> list[Any]:
    units = [Unit(step) for step in steps]
    done: list[Any] = []
    pending = [units]
    tried: set[Unit] = set()
    while pending:
        run = pending.pop()
        split = _first_group(run, users, blocking, tried)
        if split:
            pending += split[::-1]
        else:
            for unit in run:
                is_open = isinstance(unit.step, Loop) and not unit.step.parallel
                done.append(
                    replace(unit.step, body=_merged(unit.step.body, users, blocking))
                    if is_open
                    else unit.step
                )
    return done


def _first_group(
    run: list[Unit], users: Counter[Buffer], blocking: Blocking, tried: set[Unit]
) -> list[list[Unit]] | None:
    """The steps before a new group, the group, and those after it. It grows from a costly step."""
    seeds = sorted(
        (u for u in run if u.is_divisible and u.stages and u not in tried), key=lambda u: -u.work
    )
    for seed in seeds[:_MOST_ATTEMPTS]:
        stage = max(seed.stages, key=work)
        for axis, count in _divisions(stage, blocking, bool(seed.slices)):
            division = _Division(run, count, blocking)
            if not division.grow_from(seed, stage, axis):
                continue
            before, members, after = division.ordered()
            stages = sum(len(member.stages) for member in members)
            if stages > 1 and blocking.repays(members, count):
                return [before, [Unit(division.loop(members, users))], after]
        tried.add(seed)
    return None


def _divisions(stage: Stage, blocking: Blocking, in_loop: bool) -> Iterator[tuple[int, int]]:
    """The stage's outermost axis, and the best number of blocks along it."""
    target = stage.stores[0].target
    axes = [axis for axis in range(stage.rank) if stage.extents[axis] > 1 and target.strides[axis]]
    for axis in sorted(axes, key=lambda axis: -abs(target.strides[axis]))[:1]:
        if count := blocking.count(stage, axis, in_loop):
            yield axis, count


def first_block(stage: Stage, axis: int, count: int) -> Stage:
    pieces = stage.split(axis, 1, stage.extents[axis] // count)
    return pieces.permuted([each for each in range(len(pieces.extents)) if each != axis])


class _Division:
    """Finds the axis of each stage along which `count` blocks use separate parts of every buffer."""

    def __init__(self, run: list[Unit], count: int, blocking: Blocking) -> None:
        self._run, self._count, self._blocking = run, count, blocking
        self._axes: dict[int, int] = {}
        self._spans: dict[Buffer, int] = {}
        """For each buffer that is written, or walked by a loop: how far apart its blocks lie."""
        self._members: dict[Unit, None] = {}
        self._written = set().union(*(unit.written for unit in run))

    def grow_from(self, seed: Unit, stage: Stage, axis: int) -> bool:
        if not self._admit(seed, {id(stage): axis}):
            return False
        users = defaultdict(list)
        for unit in self._run:
            for buffer in unit.touched if unit.is_divisible else ():
                users[buffer].append(unit)
        frontier = [seed]
        while frontier:
            shared = [buffer for buffer in frontier.pop().touched if self._spans.get(buffer)]
            for unit in dict.fromkeys(unit for buffer in shared for unit in users[buffer]):
                if unit not in self._members and self._admit(unit, {}):
                    frontier.append(unit)
            frontier.sort(key=self._run.index)  # Sets have no order, and the outcome must repeat.
        return True

    def _admit(self, unit: Unit, axes: dict[int, int]) -> bool:
        spans, waiting = dict(self._spans), list(unit.stages)
        while waiting:
            found = [
                (stage, axes.get(id(stage), self._axis(stage, unit, spans))) for stage in waiting
            ]
            waiting = [stage for stage, axis in found if axis is None]
            if len(waiting) == len(found):
                return False
            for stage, axis in found:
                if axis is not None and not self._claim(stage, axis, unit, spans):
                    return False
                axes |= {} if axis is None else {id(stage): axis}
        for piece in unit.slices.values():
            if (span := spans.get(unit.root(piece.buffer))) and piece.step % (span * self._count):
                return False
        self._spans, self._members[unit] = spans, None
        self._axes |= axes
        return True

    def _span(self, stage: Stage, access: Access, axis: int) -> int:
        return access.strides[axis] * stage.extents[axis] // self._count

    def _axis(self, stage: Stage, unit: Unit, spans: dict[Buffer, int]) -> int | None:
        for access in stage.in_memory:
            if span := spans.get(unit.root(access.buffer)):
                for axis in range(stage.rank):
                    if (
                        stage.extents[axis] % self._count == 0
                        and self._span(stage, access, axis) == span
                    ):
                        return axis
        return None

    def _claim(self, stage: Stage, axis: int, unit: Unit, spans: dict[Buffer, int]) -> bool:
        if not self._blocking.admits(stage, axis, self._count, bool(unit.slices)):
            return False
        for access in stage.in_memory:
            root, span = unit.root(access.buffer), self._span(stage, access, axis)
            is_written = root in unit.written
            if root not in self._written and access.buffer not in unit.slices:
                continue
            if span > 0 and not access.via and self._stays_in_block(stage, access, axis, span):
                if spans.setdefault(root, span) != span:
                    return False
            elif is_written or (span and access.buffer in unit.slices) or spans.setdefault(root, 0):
                return False
        return True

    def _stays_in_block(self, stage: Stage, access: Access, axis: int, span: int) -> bool:
        """Whole rounds of all the blocks, such as the time axis of a stack, do not count."""
        period = span * self._count
        if access.buffer.size > period and not self._blocking.allows_stripes(
            span * access.dtype.itemsize
        ):
            return False
        extents = (
            *stage.extents[:axis],
            stage.extents[axis] // self._count,
            *stage.extents[axis + 1 :],
        )
        reached = span_within(extents, access, period)
        return reached.start >= 0 and reached.stop <= span

    def ordered(self) -> tuple[list[Unit], list[Unit], list[Unit]]:
        """Each step goes before the group, in it, or, if it must follow something in it, after."""
        lists: tuple[list[Unit], list[Unit], list[Unit]] = [], [], []
        uses: list[tuple[set[Buffer], set[Buffer]]] = [(set(), set()) for _ in lists]
        waiting = len(self._members)
        for unit in self._run:
            # Made early, a large result would only take up memory for longer.
            stays_late = not waiting and any(b.nbytes > _LARGEST_HASTENED for b in unit.written)
            waiting -= unit in self._members
            if stays_late or unit.conflicts(*uses[2]):
                place = 2
            else:
                place = 1 if unit in self._members else 2 if unit.conflicts(*uses[1]) else 0
            lists[place].append(unit)
            uses[place][0].update(unit.touched)
            uses[place][1].update(unit.written)
        return lists

    def loop(self, members: Sequence[Unit], users: Counter[Buffer]) -> Loop:
        blocks = _Blocks(members, users, self._count)

        def block_of(step: Any, unit: Unit) -> Any:
            if isinstance(step, Loop):
                slices = [
                    piece
                    if piece.parent in unit.slices
                    else blocks.slice(piece, self._spans.get(piece.parent, 0))
                    for piece in step.slices
                ]
                return replace(
                    step, slices=slices, body=[block_of(each, unit) for each in step.body]
                )
            axis = self._axes[id(step)]
            kept = {
                *unit.slices,
                *(store.target.buffer for store in step.stores if store.mode is Write.LOCAL),
            }
            moved = step.with_accesses(
                lambda each: (
                    each
                    if each.buffer in kept
                    else blocks.access(each, self._span(step, each, axis))
                )
            )
            return first_block(moved, axis, self._count)

        body = [block_of(unit.step, unit) for unit in members]
        return Loop(self._count, blocks.slices, body, parallel=True)


class _Blocks:
    """Each block's part of every buffer: a slice, or scratch if no step outside them uses it."""

    def __init__(self, members: Sequence[Unit], users: Counter[Buffer], count: int) -> None:
        inside = Counter(
            b for unit in members for step in all_steps([unit.step]) for b in set(step.buffers())
        )
        written = set().union(*(unit.written for unit in members))
        self._private = {
            b for b in written if b.home is MemorySpace.ARENA and inside[b] == users[b]
        }
        self._cuts = [piece for unit in members for piece in unit.slices.values()]
        self._count = count
        self._parts: dict[tuple[Buffer, int], Buffer] = {}
        self.slices: list[Slice] = []

    def _part(self, buffer: Buffer, span: int) -> Buffer:
        if span and (buffer, span) not in self._parts:
            period = span * self._count
            steps = {piece.step for piece in self._cuts if piece.parent is buffer}
            is_carry = buffer.size == 2 * period and steps == {period}
            if buffer in self._private and (buffer.size == period or is_carry):
                part = Buffer(buffer.size // self._count, buffer.dtype, MemorySpace.SCRATCH)
            else:
                home = (
                    MemorySpace.COUNTER if buffer.home is MemorySpace.COUNTER else MemorySpace.SLICE
                )
                part = Buffer(buffer.size, buffer.dtype, home)
                self.slices.append(Slice(part, buffer, span, 0, 1, self._count))
            self._parts[buffer, span] = part
        return self._parts.get((buffer, span), buffer)

    def _closed_up(self, distance: int, span: int) -> int:
        """In scratch, the other blocks' parts do not lie between a block's own."""
        periods, rest = divmod(abs(distance), span * self._count)
        return int(math.copysign(periods * span + rest, distance))

    def access(self, access: Access, span: int) -> Access:
        part = self._part(access.buffer, span)
        if part is access.buffer or part.home is not MemorySpace.SCRATCH:
            return access._replace(buffer=part)
        strides = tuple(self._closed_up(stride, span) for stride in access.strides)
        return Access(part, self._closed_up(access.offset, span), strides, access.via)

    def slice(self, piece: Slice, span: int) -> Slice:
        moved = self.access(Access(piece.parent, piece.step, ()), span)
        return piece._replace(parent=moved.buffer, step=moved.offset)
