"""Cuts a product into blocks that fit the caches, and copies its factors into their order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from dlplugins.backends.cpu.caches import caches
from dlplugins.backends.cpu.target import Target
from dlplugins.backends.cpu.tiling import (
    kernel_of,
    map_nests,
    with_last,
)
from dlplugins.compiler.lazy import footprint
from dlplugins.compiler.loop_ir import (
    BFLOAT16,
    Access,
    Apply,
    Buffer,
    MemorySpace,
    Stage,
    Store,
    converted,
    dense_strides,
)
from dlplugins.compiler.loop_transforms import even_size
from dlplugins.compiler.memory_plan import Kernel, Nest, Part
from dlplugins.compiler.narrow import decoded_by, widened
from dlplugins.graph.sizes import hint

_BLOCK_BYTES = caches().second // 4
# What one factor can count on of each.
FIRST_LEVEL_BYTES, LAST_LEVEL_BYTES = caches().first * 2 // 3, caches().last * 3 // 8


class Choice(NamedTuple):
    cost: float
    rows_axis: int | None
    columns_axis: int | None
    rows: int
    columns: int
    wide: int | None = None
    """The factor that is loaded as vectors, if only one is."""
    folded: int | None = None


class Blocking(NamedTuple):
    """Walks the wide factor a block at a time, and runs all of the rows against each block."""

    choice: Choice
    wide: int
    lanes: int
    tasks: int
    target: Target
    is_invariant: bool

    def kernel(self, stage: Stage) -> tuple[list[Stage], Kernel]:
        choice = self.choice
        wide = stage.factors[self.wide]
        tile = (choice.rows_axis, choice.columns_axis)
        others = [axis for axis in range(stage.rank) if axis not in tile]
        own = [axis for axis in others if wide.varies(axis)]
        shared = [axis for axis in others if axis not in own]
        stage = stage.permuted([*own, *shared, *tile, *stage.reduced_axes])
        if not own and self._is_tall(stage.hinted):
            return self._by_rows(stage)
        before, stage = self._with_narrow_packed(stage)
        hinted = stage.hinted
        wide = hinted.factors[self.wide]
        batch = math.prod(hinted.extents[: len(own)])
        panels = math.ceil(hinted.extents[stage.rank - 1] / choice.columns)
        # With panels enough for every thread, a task takes all rows and packs for itself.
        by_block = batch * panels >= min(self.tasks, 2 * self.target.threads)
        # Where it is small and the result is tall, whole rows keep threads' stores far apart.
        is_small = footprint(wide, hinted.extents) * _itemsize(stage) <= _BLOCK_BYTES // 2
        if is_small and batch == 1 and hinted.outputs >= hinted.extents[stage.rank - 1] ** 2:
            by_block = False
        packs_per_task = by_block and not self.is_invariant
        per_block = _BLOCK_BYTES // (hinted.depth * choice.columns * _itemsize(stage))
        if by_block:
            per_block = min(per_block, math.ceil(batch * panels / self.tasks))
        packs = self._wide_needs_packing(hinted)

        parts: list[Part] = []
        nests: list[Nest] = []
        for block in self._blocks(stage, len(own), per_block):
            grid = len(own) + 1 if by_block else 0
            packing: list[Nest] = []
            if packs:
                order = [*range(block.rank - 1), *block.reduced_axes, block.rank - 1]
                copy, block = packed(
                    block, self.wide, order, grid * packs_per_task, self.is_invariant
                )
                if packs_per_task:
                    packing, _ = map_nests(copy, self.target, grid)
                else:
                    before.append(copy)
            at = block.rank - 3
            rows = [with_last(piece, at + 1, at + 3) for piece in block.cut(at, choice.rows)]
            products = [Nest(piece, self.lanes) for piece in rows]
            parts.append(Part(grid, packing + products))
            nests += products
        return before, Kernel(parts, self.tasks > 1) if by_block else kernel_of(nests, self.tasks)

    def _is_tall(self, stage: Stage) -> bool:
        """Whether the other factor is too large to be walked again for each block of the wide one."""
        wide, narrow = (
            footprint(x, stage.extents) * _itemsize(stage)
            for x in (stage.factors[self.wide], stage.factors[1 - self.wide])
        )
        is_long = stage.extents[stage.rank - 2] >= 16 * self.choice.rows
        return is_long and narrow > max(LAST_LEVEL_BYTES, 2 * wide) and wide > _BLOCK_BYTES

    def _by_rows(self, stage: Stage) -> tuple[list[Stage], Kernel]:
        """Each task packs a block of rows, and runs all of the wide factor against it."""
        at, (_, _, _, rows, columns, *_) = stage.rank - 2, self.choice
        nbytes = hint(stage.depth) * rows * _itemsize(stage)
        before, parts = [], []
        for strip in stage.cut(at + 1, columns):
            order = [*range(strip.rank - 1), *strip.reduced_axes, strip.rank - 1]
            copy, strip = packed(strip, self.wide, order, 0, self.is_invariant)
            before.append(copy)
            for block in strip.cut(at, rows * max(_BLOCK_BYTES // nbytes, 4)):
                packing: list[Nest] = []
                if block.factors[1 - self.wide].strides[-1] != 1 or is_converted(
                    block, 1 - self.wide
                ):
                    order = [*range(at + 1), *block.reduced_axes, *range(at + 1, block.rank)]
                    copy, block = packed(block, 1 - self.wide, order, grid=at + 1)
                    packing, _ = map_nests(copy, self.target, at + 1)
                # Its axes are: outer, block, rows, panel, columns, reduced.
                for_panel = block.permuted(
                    [*range(at + 1), at + 2, at + 1, *range(at + 3, len(block.extents))]
                )
                tiled = [Nest(piece, self.lanes) for piece in for_panel.cut(at + 2, rows)]
                parts.append(Part(at + 1, packing + tiled))
        return before, Kernel(parts, self.tasks > 1)

    def _blocks(self, stage: Stage, own: int, per_block: int) -> Iterator[Stage]:
        """Stages whose axes are: own, block, shared, rows, panel, columns, reduced."""
        at = stage.rank - 1
        for strip in stage.cut(at, self.choice.columns):
            for block in strip.cut(at, even_size(strip.extents[at], per_block)):
                rest = [axis for axis in range(len(block.extents)) if axis != at]
                yield block.permuted([*rest[:own], at, *rest[own:]])

    def _wide_needs_packing(self, stage: Stage) -> bool:
        wide = stage.factors[self.wide]
        if wide.buffer.fits_bfloat16:
            return True
        reuse = stage.outputs * stage.depth // footprint(wide, stage.extents)
        reuse *= 16 if self.is_invariant else 1
        if is_converted(stage, self.wide) and reuse > self.choice.rows:
            return True
        if not wide.is_contiguous(stage.rank - 1):
            return reuse > self.choice.rows and stage.extents[stage.rank - 1] > 1
        scattered = stage.reduced and abs(wide.strides[-1]) > 2 * self.choice.columns
        span = stage.depth * abs(wide.strides[-1]) * _itemsize(stage)
        # While it spans little more than the second-level cache, a copy repays only much reuse.
        tiles = 4 if span > 2 * _BLOCK_BYTES else 16
        return bool(scattered) and span > FIRST_LEVEL_BYTES and reuse >= tiles * self.choice.rows

    def _with_narrow_packed(self, stage: Stage) -> tuple[list[Stage], Stage]:
        """Copies the other factor to convert it, or if its stride puts it in a few cache sets."""
        which = 1 - self.wide
        hinted = stage.hinted
        narrow = hinted.factors[which]
        stride = stage.factors[which].strides[-1] * _itemsize(stage) if stage.reduced else 0
        reuse = hinted.outputs * hinted.depth // footprint(narrow, hinted.extents)
        is_long = abs(hint(stride)) * hinted.extents[-1] >= _BLOCK_BYTES
        clashes = stride and not stride % 512 and is_long and reuse >= 64
        if not (clashes or (is_converted(stage, which) and reuse > self.lanes)):
            return [], stage
        order = list(range(len(stage.extents)))
        if not clashes:
            order.sort(key=lambda axis: -abs(narrow.strides[axis]))
        copy, stage = packed(stage, which, order, grid=0)
        return [copy], stage


def is_converted(stage: Stage, which: int) -> bool:
    """Whether a factor takes more than a load."""
    assert isinstance(stage.body, Apply)
    return isinstance(stage.body.operands[which], Apply)


def _itemsize(stage: Stage) -> int:
    """Of a packed factor, at most."""
    assert stage.body is not None
    return stage.body.dtype.itemsize


def packed(
    stage: Stage, which: int, order: Sequence[int], grid: int, is_kept: bool = False
) -> tuple[Stage, Stage]:
    """A stage that copies a factor into `order`, and the product reading the copy.

    With a grid, each task makes the part that it needs, in its own scratch. A copy that `is_kept`
    is as narrow as it can be, and any other is ready to multiply.
    """
    assert isinstance(stage.body, Apply)
    operands, source = list(stage.body.operands), stage.factors[which]
    value = operands[which]
    if is_kept and decoded_by(value, "widen"):
        value = source
    elif is_kept and source.buffer.fits_bfloat16:
        value = converted(source, BFLOAT16)
    copied = [n if a < grid or source.varies(a) else 1 for a, n in enumerate(stage.extents)]
    held = (1,) * grid + tuple(copied[grid:])
    buffer = Buffer(
        math.prod(held), value.dtype, MemorySpace.SCRATCH if grid else MemorySpace.ARENA
    )
    target = Access(buffer, 0, dense_strides(held, order))
    operands[which] = target if target.dtype == operands[which].dtype else widened(target)
    limits = [x for x in stage.limits if any(x.strides[a] for a, n in enumerate(copied) if n != 1)]
    copy = Stage(tuple(copied), (Store(target, value),), limits=tuple(limits))
    return copy, replace(stage, body=stage.body._replace(operands=tuple(operands)))
