"""From fused stages to launches, as few as the order of the work allows."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dlplugins.backends.cuda.blocking import LaunchBlocking
from dlplugins.backends.cuda.launches import Blocks, Launch, Round
from dlplugins.backends.cuda.levels import levels
from dlplugins.backends.cuda.mapping import Nest, nest_of, one_block
from dlplugins.backends.cuda.pieces import shortened
from dlplugins.backends.cuda.products import by_library
from dlplugins.backends.cuda.target import SCRATCH_BYTES, VECTOR_BYTES, Target
from dlplugins.compiler.loop_ir import Buffer, Loop, MemorySpace, Stage, all_steps
from dlplugins.compiler.memory_plan import Memory
from dlplugins.compiler.reshaping import simplest
from dlplugins.compiler.row_blocks import merge_rows

_FULL_KERNEL = 64
"""With this many stages it takes no more parts: the time to compile it grows with their square."""
# A kernel has the registers of its hungriest part, which would slow one that fills the GPU often.
_MOST_SHARED_FILLS = 8


def schedule(steps: Sequence[Any], target: Target, before: Sequence[Any]) -> list[Any]:
    """Gives launches, products for cuBLAS, callbacks, and loops over those.

    The steps `before` are in their blocks already.
    """
    prepared = list(_prepared(steps, target, is_guarded=False))
    steps = [*before, *merge_rows(prepared, LaunchBlocking(target))]
    return _Scheduler(steps, target).launches(steps, ())


def _prepared(steps: Sequence[Any], target: Target, is_guarded: bool) -> Iterator[Any]:
    for step in steps:
        if isinstance(step, Loop):
            body = list(_prepared(step.body, target, is_guarded or bool(step.guard)))
            is_block = step.length == 1 and not (step.guard or step.slices)
            yield from body if is_block else [replace(step, body=body)] if body else []
        elif not isinstance(step, Stage):
            yield step
        # A call of cuBLAS cannot look at a guard.
        elif not is_guarded and (parts := by_library(step, target)):
            yield from parts
        else:
            yield from shortened(simplest(step), target)


class _Scheduler:
    def __init__(self, steps: Sequence[Any], target: Target) -> None:
        self._target, self._alone = target, one_block(target)
        self._users = _users(steps)
        self._unaligned: set[Buffer] = set()
        for step in all_steps(steps):
            for buffer, parent, stride, *_ in step.slices if isinstance(step, Loop) else ():
                if parent in self._unaligned or stride * buffer.dtype.itemsize % VECTOR_BYTES:
                    self._unaligned.add(buffer)

    def launches(self, steps: Sequence[Any], guards: tuple[Buffer, ...]) -> list[Any]:
        scheduled: list[Any] = []
        for level in levels(steps, self._cycles_if_small):
            parts: list[Nest | Blocks] = []
            for chain in level:
                step = chain[0]
                if len(chain) == 1 and isinstance(step, Stage):
                    parts.append(nest_of(step, self._target, self._unaligned))
                elif isinstance(step, Loop) and step.parallel:
                    parts.append(self._blocks(step))
                elif self._cycles_if_small(step) is not None:
                    parts.append(self._blocks(self._with_scratch(chain)))
                elif isinstance(step, Loop):
                    inner = (*guards, step.guard) if step.guard else guards
                    scheduled.append(replace(step, body=self.launches(step.body, inner)))
                else:
                    scheduled.append(step)
            scheduled += self._side_by_side(parts, guards)
        return scheduled

    def _cycles_if_small(self, step: Any) -> float | None:
        if isinstance(step, Stage):
            nest = nest_of(step, self._alone)
            # More blocks are no help to a number that takes long to compute.
            return nest.cycles if nest.cycles <= self._alone.small or step.extents == () else None
        if not isinstance(step, Loop) or step.parallel:
            return None
        times = list(map(self._cycles_if_small, step.body))
        return None if None in times else step.length * sum(filter(None, times))

    def _with_scratch(self, chain: list[Any]) -> Loop:
        """One block's steps. What no others use becomes its scratch."""
        for buffer, count in _users(chain).items():
            if buffer.home is MemorySpace.ARENA and count == self._users[buffer]:
                buffer.home = MemorySpace.SCRATCH
        return Loop(1, body=chain, parallel=True)

    def _blocks(self, loop: Loop) -> Blocks:
        loop = self._in_rounds(loop)
        memory = Memory(loop.body)
        scratch, size = (
            {each: memory.offsets[each] for each in memory.private},
            memory.scratch_bytes,
        )
        spill = Buffer(loop.length * size, np.dtype(np.uint8)) if size > SCRATCH_BYTES else None
        return Blocks(loop, scratch, size, spill)

    def _in_rounds(self, loop: Loop) -> Loop:
        def member(step: Any) -> Any:
            if isinstance(step, Loop):
                return self._in_rounds(step)
            return nest_of(simplest(step), self._alone, self._unaligned)

        rounds = [Round([member(step) for (step,) in level]) for level in levels(loop.body)]
        return replace(loop, body=rounds)

    def _side_by_side(self, parts: list[Nest | Blocks], guards: tuple[Buffer, ...]) -> list[Launch]:
        """Blocks start in order, so those that run long come first."""
        fill = self._target.processors * self._target.resident
        launches, shared, stages = [], list[Nest | Blocks](), 0
        for part in sorted(parts, key=lambda p: -p.cycles if isinstance(p, Nest) else -math.inf):
            alone = Launch([part], guards)
            if part.tasks > _MOST_SHARED_FILLS * fill:
                launches.append(alone)
                continue
            if shared and stages + len(alone.steps) > _FULL_KERNEL:
                launches.append(Launch(shared, guards))
                shared, stages = [], 0
            shared.append(part)
            stages += len(alone.steps)
        return launches + [Launch(shared, guards)] * bool(shared)


def _users(steps: Sequence[Any]) -> Counter[Buffer]:
    return Counter(buffer for step in all_steps(steps) for buffer in set(step.buffers()))
