"""From fused stages to launches, as few as the order of the work allows."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from dlplugins.backends.cuda.blocking import LaunchBlocking
from dlplugins.backends.cuda.launches import Blocks, Guards, Launch, Member, Round, Scheduled
from dlplugins.backends.cuda.levels import levels
from dlplugins.backends.cuda.mapping import Nest, nest_of, one_block
from dlplugins.backends.cuda.products import Gemm, by_library
from dlplugins.backends.cuda.split_reductions import shortened
from dlplugins.backends.cuda.target import SCRATCH_BYTES, VECTOR_BYTES, Target
from dlplugins.compiler.dependences import user_counts
from dlplugins.compiler.loop_ir import (
    Barrier,
    Buffer,
    Callback,
    Loop,
    MemorySpace,
    Stage,
    Statement,
    walk,
)
from dlplugins.compiler.loop_transforms import canonical
from dlplugins.compiler.memory_plan import Memory
from dlplugins.compiler.row_blocks import merge_rows

_FULL_KERNEL = 64
"""With this many stages it takes no more parts: the time to compile it grows with their square."""
# A kernel has the registers of its hungriest part, which would slow one that fills the GPU often.
_MOST_SHARED_FILLS = 8


def schedule(fused: list[Statement], target: Target, before: list[Statement]) -> list[Scheduled]:
    """Gives launches, products for cuBLAS, callbacks, and loops over those.

    The statements `before` are in their blocks already.
    """
    prepared = list(_prepared(fused, target, is_guarded=False))
    statements = [*before, *merge_rows(prepared, LaunchBlocking(target))]
    return _Scheduler(statements, target).launches(statements, ())


def _prepared(statements: list[Statement], target: Target, is_guarded: bool) -> Iterator[Statement]:
    for statement in statements:
        if isinstance(statement, Loop):
            body = list(_prepared(statement.body, target, is_guarded or bool(statement.guard)))
            is_block = statement.length == 1 and not (statement.guard or statement.slices)
            yield from body if is_block else [statement.with_body(body)] if body else []
        elif not isinstance(statement, Stage):
            yield statement
        # A call of cuBLAS cannot look at a guard.
        elif not is_guarded and (parts := by_library(statement, target)):
            yield from parts
        else:
            yield from shortened(canonical(statement), target)


class _Scheduler:
    def __init__(self, statements: Sequence[Statement], target: Target) -> None:
        self._target, self._alone = target, one_block(target)
        self._users = user_counts(statements)
        self._unaligned: set[Buffer] = set()
        for each in walk(statements):
            for buffer, parent, stride, *_ in each.slices if isinstance(each, Loop) else ():
                if parent in self._unaligned or stride * buffer.dtype.itemsize % VECTOR_BYTES:
                    self._unaligned.add(buffer)

    def launches(self, statements: Sequence[Statement], guards: Guards) -> list[Scheduled]:
        scheduled: list[Scheduled] = []
        for level in levels(statements, self._cycles_if_small):
            parts: list[Nest | Blocks] = []
            for chain in level:
                statement = chain[0]
                if len(chain) == 1 and isinstance(statement, Stage):
                    parts.append(nest_of(statement, self._target, self._unaligned))
                elif isinstance(statement, Loop) and statement.parallel:
                    parts.append(self._blocks(statement))
                elif self._cycles_if_small(statement) is not None:
                    parts.append(self._blocks(self._with_scratch(chain)))
                elif isinstance(statement, Loop):
                    inner = (*guards, statement.guard) if statement.guard else guards
                    scheduled.append(statement.with_body(self.launches(statement.body, inner)))
                elif not isinstance(statement, Barrier):
                    assert isinstance(statement, Gemm | Callback)
                    scheduled.append(statement)
            scheduled += self._side_by_side(parts, guards)
        return scheduled

    def _cycles_if_small(self, statement: Statement) -> float | None:
        if isinstance(statement, Stage):
            cycles = nest_of(statement, self._alone).cycles
            # More blocks are no help to a number that takes long to compute.
            return cycles if cycles <= self._alone.small or not statement.extents else None
        if not isinstance(statement, Loop) or statement.parallel:
            return None
        times = list(map(self._cycles_if_small, statement.body))
        return None if None in times else statement.length * sum(filter(None, times))

    def _with_scratch(self, chain: list[Statement]) -> Loop[Statement]:
        """A chain as the work of one block. What nothing else uses becomes its scratch."""
        for buffer, count in user_counts(chain).items():
            if buffer.space is MemorySpace.ARENA and count == self._users[buffer]:
                buffer.space = MemorySpace.SCRATCH
        return Loop(1, body=chain, parallel=True)

    def _blocks(self, statements: Loop[Statement]) -> Blocks:
        loop = self._in_rounds(statements)
        memory = Memory(loop.body)
        size = memory.scratch_bytes
        spill = Buffer(loop.length * size, np.dtype(np.uint8)) if size > SCRATCH_BYTES else None
        return Blocks(loop, {each: memory.offsets[each] for each in memory.private}, size, spill)

    def _in_rounds(self, loop: Loop[Statement]) -> Loop[Round]:
        def member(statement: Statement) -> Member:
            if isinstance(statement, Stage):
                return nest_of(canonical(statement), self._alone, self._unaligned)
            assert isinstance(statement, Loop), "a block makes no calls"
            return self._in_rounds(statement)

        return loop.with_body([Round([member(s) for (s,) in level]) for level in levels(loop.body)])

    def _side_by_side(self, parts: list[Nest | Blocks], guards: Guards) -> list[Launch]:
        """Blocks start in order, so those that run long come first."""
        fill = self._target.processors * self._target.resident
        launches, shared, stages = [], list[Nest | Blocks](), 0
        for part in sorted(parts, key=lambda p: -p.cycles if isinstance(p, Nest) else -math.inf):
            alone = Launch([part], guards)
            if part.tasks > _MOST_SHARED_FILLS * fill:
                launches.append(alone)
                continue
            if shared and stages + len(alone.members) > _FULL_KERNEL:
                launches.append(Launch(shared, guards))
                shared, stages = [], 0
            shared.append(part)
            stages += len(alone.members)
        return launches + [Launch(shared, guards)] * bool(shared)
