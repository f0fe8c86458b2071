"""How rows are shared out on a CPU: in blocks that stay in one core's cache."""

from collections.abc import Sequence

from dlplugins.backends.cpu.caches import caches
from dlplugins.compiler.dependences import Unit
from dlplugins.compiler.lazy import footprint
from dlplugins.compiler.loop_ir import Stage
from dlplugins.graph.sizes import hint

_BLOCK_BYTES = caches().second // 8
"""What one stage should touch of a block."""
_LARGEST_SHARED_BYTES = caches().second * 5 // 16
"""Every block reads the whole of a weight, so that must stay in cache."""
_SHORTEST_STRIPE = 1024
"""Where blocks take turns through a buffer, shorter turns would share cache lines."""
_FEWEST_ROWS, _MANY_ROWS = 16, 96
_FEWEST_ROWS_IN_LOOP = 4
"""Thinner tiles cost less than threads that wait for each other at every turn."""
_LEAST_WORK = 60_000


class CacheBlocking:
    def count(self, stage: Stage, axis: int, in_loop: bool) -> int | None:
        moving = {each.buffer: each for each in stage.in_memory if each.varies(axis)}.values()
        sizes = (
            min(footprint(x, stage.extents), hint(x.buffer.size)) * x.dtype.itemsize for x in moving
        )
        nbytes = sum(sizes)
        extent, rows = stage.extents[axis], _rows(stage, axis)
        divisors = (n for n in range(2, min(extent, 256) + 1) if extent % n == 0)
        counts = [
            n
            for n in divisors
            if rows // n >= _FEWEST_ROWS
            or (n == 2 and in_loop and rows // 2 >= _FEWEST_ROWS_IN_LOOP)
        ]
        # An even number shares out evenly, and a few more than needed let a fast thread help.
        enough = [n for n in counts if nbytes <= n * _BLOCK_BYTES and (n % 2 == 0 or n > 6)]
        if enough:
            return enough[0]
        return counts[-1] if counts and (counts[-1] > 6 or in_loop) else None

    def admits(self, stage: Stage, axis: int, count: int, in_loop: bool) -> bool:
        """Every thread must fetch a whole weight, where by columns it would fetch all the rows."""
        if any(_is_packed_once(stage, at, axis) for at in range(len(stage.factors))):
            return False
        shared = [factor for factor in stage.factors if not factor.varies(axis)]
        if not shared:
            return True
        size, rows = footprint(shared[0], stage.extents), _rows(stage, axis)
        nbytes, moved = size * shared[0].dtype.itemsize, stage.outputs + rows * stage.depth
        is_light = in_loop or nbytes <= _LARGEST_SHARED_BYTES // 5 or size <= moved
        fewest = min(_FEWEST_ROWS, _FEWEST_ROWS_IN_LOOP) if in_loop else _FEWEST_ROWS
        # A narrow weight is quick to fetch again, beside what the many rows of a block do with it.
        is_amortised = shared[0].buffer.base is not None and rows // count >= _MANY_ROWS
        fits = nbytes <= _LARGEST_SHARED_BYTES * (4 if is_amortised else 1)
        return is_light and fits and rows // count >= fewest

    def allows_stripes(self, nbytes: int) -> bool:
        return nbytes >= _SHORTEST_STRIPE

    def repays(self, members: Sequence[Unit], count: int) -> bool:
        return sum(member.work for member in members) >= _LEAST_WORK * count


def _is_packed_once(stage: Stage, which: int, axis: int) -> bool:
    """Whether the axis cuts a narrow weight, of which each block would have to pack its own part."""
    factor = stage.factors[which]
    return factor.varies(axis) and bool(factor.buffer.base or factor.buffer.fits_bfloat16)


def _rows(stage: Stage, axis: int) -> int:
    """For a product, how many rows share a factor. Blocks must leave enough to fill its tiles."""
    shared = [factor for factor in stage.factors if not factor.varies(axis)]
    if not shared:
        return stage.outputs // 8
    return stage.outputs * stage.depth // footprint(shared[0], stage.extents)
