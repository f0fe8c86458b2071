"""Merges stages that share their rows into one loop over blocks of rows.

A block then passes through all of them while it is in one core's cache, with no barrier between.
A scan whose rows never meet joins whole, so that threads do not wait for each other at each step.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from dlplugins.machines.kernel import (
    STATUS,
    Access,
    Buffer,
    Callback,
    Home,
    Loop,
    Slice,
    Stage,
    Write,
    all_steps,
)
from dlplugins.machines.lazy import footprint

_BLOCK_BYTES = 128 * 1024
"""What one stage should touch of a block."""
_LARGEST_SHARED_BYTES = 320 * 1024
"""Every block reads the whole of a weight, so that must stay in cache."""
_SHORTEST_STRIPE = 1024
"""Where blocks take turns through a buffer, shorter turns would share cache lines."""
_FEWEST_ROWS = 16
_LEAST_WORK = 60_000
_MOST_ATTEMPTS = 24


def merge_rows(steps: Sequence[Any]) -> list[Any]:
    """Blocks follow from shapes alone, so that no result depends on the number of threads."""
    users: Counter[Buffer] = Counter()
    for step in all_steps(steps):
        users.update(set(step.buffers()))
    return _merged(steps, users)


def _merged(steps: Sequence[Any], users: Counter[Buffer]) -> list[Any]:
    units = [_Unit(step) for step in steps]
    done: list[Any] = []
    pending = [units]
    while pending:
        run = pending.pop()
        split = _first_group(run, users)
        if split:
            pending += split[::-1]
        else:
            for unit in run:
                is_open = isinstance(unit.step, Loop) and not unit.step.parallel
                done.append(
                    replace(unit.step, body=_merged(unit.step.body, users))
                    if is_open
                    else unit.step
                )
    return done


class _Unit:
    """A step, with what it reads and writes. A slice counts as the buffer that it is cut from."""

    def __init__(self, step: Any) -> None:
        self.step = step
        inner = list(all_steps([step]))
        self.stages = [each for each in inner if isinstance(each, Stage)]
        loops = [each for each in inner if isinstance(each, Loop)]
        self.slices = {piece.buffer: piece for loop in loops for piece in loop.slices}
        self.touched = {self.root(buffer) for each in inner for buffer in each.buffers()} - {STATUS}
        self.written = {self.root(buffer) for each in inner for buffer in each.written()} - {STATUS}
        self.is_divisible = (
            not any(isinstance(each, Callback) for each in inner)
            and not any(loop.guard or loop.parallel for loop in loops)
            and not any(stage.scatters for stage in self.stages)
        )
        self.work = sum(map(_work, self.stages)) * math.prod(loop.length for loop in loops)
        self.was_tried = False

    def root(self, buffer: Buffer) -> Buffer:
        while buffer in self.slices:
            buffer = self.slices[buffer].parent
        return buffer

    def conflicts(self, touched: set[Buffer], written: set[Buffer]) -> bool:
        return not (self.touched.isdisjoint(written) and self.written.isdisjoint(touched))


def _work(stage: Stage) -> int:
    """In multiply-adds, of which a product does about eight for each element of anything else."""
    return stage.outputs * (stage.depth * (1 if stage.factors else 8) + 8 * len(stage.stores))


def _first_group(run: list[_Unit], users: Counter[Buffer]) -> list[list[_Unit]] | None:
    """The steps before a new group, the group, and those after it. It grows from a costly step."""
    seeds = sorted(
        (u for u in run if u.is_divisible and u.stages and not u.was_tried), key=lambda u: -u.work
    )
    for seed in seeds[:_MOST_ATTEMPTS]:
        stage = max(seed.stages, key=_work)
        for axis, count in _divisions(stage):
            division = _Division(run, count)
            if not division.grow_from(seed, stage, axis):
                continue
            before, members, after = division.ordered()
            stages = sum(len(member.stages) for member in members)
            if stages > 1 and sum(member.work for member in members) >= _LEAST_WORK * count:
                return [before, [_Unit(division.loop(members, users))], after]
        seed.was_tried = True
    return None


def _divisions(stage: Stage) -> Iterator[tuple[int, int]]:
    """The stage's outermost axis, and the best number of blocks along it."""
    target = stage.stores[0].target
    axes = [axis for axis in range(stage.rank) if stage.extents[axis] > 1 and target.strides[axis]]
    for axis in sorted(axes, key=lambda axis: -abs(target.strides[axis]))[:1]:
        moving = {each.buffer: each for each in stage.in_memory if each.varies(axis)}.values()
        nbytes = sum(
            min(footprint(each, stage.extents) * each.dtype.itemsize, each.buffer.nbytes)
            for each in moving
        )
        extent, rows = stage.extents[axis], _rows(stage, axis)
        counts = [
            n
            for n in range(2, min(extent, 256) + 1)
            if extent % n == 0 and rows // n >= _FEWEST_ROWS
        ]
        # An even number shares out evenly, and a few more than needed let a fast thread help.
        enough = [n for n in counts if nbytes <= n * _BLOCK_BYTES and (n % 2 == 0 or n > 6)]
        if enough or (counts and counts[-1] > 6):
            yield axis, enough[0] if enough else counts[-1]


def _rows(stage: Stage, axis: int) -> int:
    """For a product, how many rows share a factor. Blocks must leave enough to fill its tiles."""
    shared = [factor for factor in stage.factors if not factor.varies(axis)]
    if not shared:
        return stage.outputs // 8
    return stage.outputs * stage.depth // footprint(shared[0], stage.extents)


class _Division:
    """Finds the axis of each stage along which `count` blocks use separate parts of every buffer."""

    def __init__(self, run: list[_Unit], count: int) -> None:
        self._run, self._count = run, count
        self._axes: dict[int, int] = {}
        self._spans: dict[Buffer, int] = {}
        """For each buffer that is written, or walked by a loop: how far apart its blocks lie."""
        self._members: dict[_Unit, None] = {}
        self._written = set().union(*(unit.written for unit in run))

    def grow_from(self, seed: _Unit, stage: Stage, axis: int) -> bool:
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

    def _admit(self, unit: _Unit, axes: dict[int, int]) -> bool:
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

    def _axis(self, stage: Stage, unit: _Unit, spans: dict[Buffer, int]) -> int | None:
        for access in stage.in_memory:
            if span := spans.get(unit.root(access.buffer)):
                for axis in range(stage.rank):
                    if (
                        stage.extents[axis] % self._count == 0
                        and self._span(stage, access, axis) == span
                    ):
                        return axis
        return None

    def _claim(self, stage: Stage, axis: int, unit: _Unit, spans: dict[Buffer, int]) -> bool:
        shared = [factor for factor in stage.factors if not factor.varies(axis)]
        if shared and not self._is_worth_sharing(stage, axis, shared[0], bool(unit.slices)):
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

    def _is_worth_sharing(self, stage: Stage, axis: int, weight: Access, in_loop: bool) -> bool:
        """Every thread must fetch the whole weight, where by columns it would fetch all the rows."""
        size, rows = footprint(weight, stage.extents), _rows(stage, axis)
        nbytes, moved = size * weight.dtype.itemsize, stage.outputs + rows * stage.depth
        is_light = in_loop or nbytes <= _LARGEST_SHARED_BYTES // 5 or size <= moved
        return is_light and nbytes <= _LARGEST_SHARED_BYTES and rows // self._count >= _FEWEST_ROWS

    def _stays_in_block(self, stage: Stage, access: Access, axis: int, span: int) -> bool:
        """Whole rounds of all the blocks, such as the time axis of a stack, do not count."""
        period = span * self._count
        if access.buffer.size > period and span * access.dtype.itemsize < _SHORTEST_STRIPE:
            return False
        reaches = [
            stride * ((extent // self._count if each == axis else extent) - 1)
            for each, (stride, extent) in enumerate(zip(access.strides, stage.extents, strict=True))
            if stride % period
        ]
        start = access.offset % period
        return (
            start + sum(min(n, 0) for n in reaches) >= 0
            and start + sum(max(n, 0) for n in reaches) < span
        )

    def ordered(self) -> tuple[list[_Unit], list[_Unit], list[_Unit]]:
        """Each step goes before the group, in it, or, if it must follow something in it, after."""
        lists: tuple[list[_Unit], list[_Unit], list[_Unit]] = [], [], []
        uses: list[tuple[set[Buffer], set[Buffer]]] = [(set(), set()) for _ in lists]
        for unit in self._run:
            if unit.conflicts(*uses[2]):
                place = 2
            else:
                place = 1 if unit in self._members else 2 if unit.conflicts(*uses[1]) else 0
            lists[place].append(unit)
            uses[place][0].update(unit.touched)
            uses[place][1].update(unit.written)
        return lists

    def loop(self, members: Sequence[_Unit], users: Counter[Buffer]) -> Loop:
        inside = Counter(
            b for unit in members for step in all_steps([unit.step]) for b in set(step.buffers())
        )
        written = set().union(*(unit.written for unit in members))
        loop = Loop(self._count, parallel=True)
        parts: dict[tuple[Buffer, int], Buffer] = {}

        def part(buffer: Buffer, span: int) -> Buffer:
            if span and (buffer, span) not in parts:
                is_private = (
                    buffer.home is Home.ARENA
                    and buffer in written
                    and inside[buffer] == users[buffer]
                )
                if is_private and buffer.size == span * self._count:
                    parts[buffer, span] = Buffer(span, buffer.dtype, Home.SCRATCH)
                elif buffer.home is Home.COUNTER:
                    parts[buffer, span] = Buffer(0, buffer.dtype, Home.COUNTER)
                else:
                    parts[buffer, span] = Buffer(buffer.size, buffer.dtype, Home.SLICE)
                if parts[buffer, span].home is not Home.SCRATCH:
                    loop.slices.append(Slice(parts[buffer, span], buffer, span, 0, 1, self._count))
            return parts.get((buffer, span), buffer)

        def block_of(step: Any, unit: _Unit) -> Any:
            if isinstance(step, Loop):
                slices = [
                    piece
                    if piece.parent in unit.slices
                    else piece._replace(parent=part(piece.parent, self._spans.get(piece.parent, 0)))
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
            moved = step.with_buffers(
                lambda each: (
                    each.buffer
                    if each.buffer in kept
                    else part(each.buffer, self._span(step, each, axis))
                )
            )
            pieces = moved.split(axis, 1, step.extents[axis] // self._count)
            return pieces.permuted([each for each in range(len(pieces.extents)) if each != axis])

        loop.body = [block_of(unit.step, unit) for unit in members]
        return loop
