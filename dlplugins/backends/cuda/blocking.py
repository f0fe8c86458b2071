"""How rows are shared out on a GPU: to blocks that take them through many stages in one kernel."""

from collections.abc import Sequence

import numpy as np

from dlplugins.backends.cuda.mapping import nest_of, one_block
from dlplugins.backends.cuda.target import Target
from dlplugins.compiler.dependences import Unit
from dlplugins.compiler.loop_ir import Stage
from dlplugins.compiler.loop_transforms import canonical
from dlplugins.compiler.row_blocks import Cut, first_block

_MOST_BLOCKS = 1 << 16
_BLOCK_ELEMENTS = 2048
_MOST_STAGES = 128
"""A larger kernel is slow to compile, and might have more pointers than it has room for."""
# A loop that stays in its blocks spares the kernels of its other stages too.
_LAUNCHES_IN_LOOP = 3


class LaunchBlocking:
    def __init__(self, target: Target) -> None:
        self._target = target

    def count(self, stage: Stage, axis: int, in_loop: bool) -> int | None:
        """Enough blocks to fill the GPU, and for each to hold its rows in shared memory."""
        if stage.body is None and stage.rank == 1 and not in_loop:
            return None  # It has lost its rows, and can join whatever blocks its neighbours have.
        extent = stage.extents[axis]
        elements = stage.outputs * (1 if stage.factors else stage.depth)
        counts = np.arange(2, min(extent, _MOST_BLOCKS) + 1)
        counts = counts[extent % counts == 0]
        enough = counts[counts >= max(0.9 * self._target.processors, elements / _BLOCK_ELEMENTS)]
        return int(enough[0] if enough.size else counts[-1]) if counts.size else None

    def admits(self, stage: Stage, axis: int, count: int, in_loop: bool) -> bool:
        target = self._target
        block = nest_of(canonical(first_block(stage, axis, Cut(count))), one_block(target))
        rounds = -(-count // (target.processors * target.resident))
        spared = target.launch * (_LAUNCHES_IN_LOOP if in_loop else 1)
        return rounds * block.cycles <= nest_of(stage, target).cycles + spared

    def allows_stripes(self, nbytes: int) -> bool:
        return True

    def repays(self, members: Sequence[Unit], count: int) -> bool:
        """Where every stage is small, one block does better with them all."""
        stages = [stage for member in members for stage in member.stages]
        alone = one_block(self._target)
        is_large = any(nest_of(stage, alone).cycles > alone.small for stage in stages)
        return is_large and len(stages) <= _MOST_STAGES
