"""The schedule of a product: its vector axis, register tile, cache blocks and packing."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from dlplugins.backends.cpu.target import Target
from dlplugins.backends.cpu.tiling import (
    HORIZONTAL_COST,
    kernel_of,
    lanes_of,
    map_nests,
    stores_cost,
    task_count,
    tiles,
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
    Write,
    dense_strides,
)
from dlplugins.compiler.loop_transforms import even_size
from dlplugins.compiler.memory_plan import Kernel, Nest, Part
from dlplugins.graph.sizes import hint, varies

_BLOCK_BYTES = 256 * 1024  # Half of a small second-level cache.
_FIRST_LEVEL_BYTES, _LAST_LEVEL_BYTES = 32 * 1024, 12 << 20
_TRANSPOSE_COST, _SCATTER_COST = 0.7, 4
_STREAMING_COST = 0.3  # Of a weight that comes from memory.
_MOST_RAGGED_ROWS = 8  # Each needs a general register for its address.


class _Choice(NamedTuple):
    cost: float
    rows_axis: int | None
    columns_axis: int | None
    rows: int
    columns: int
    wide: int | None = None
    """The factor that is loaded as vectors, if only one is."""
    folded: int | None = None


def product_kernel(
    stage: Stage, target: Target, is_invariant: Callable[[Buffer], bool]
) -> tuple[list[Stage], Kernel] | None:
    """The stages that pack for a product, and its kernel. None where no value is used twice.

    `is_invariant` tells the factors that can be packed once, outside the loop around the stage.
    """
    lanes = lanes_of(stage, target)
    choices = list(_broadcast_choices(stage, lanes, target, is_invariant))
    choices += _folding_choices(stage, lanes, target)
    choices += _lanewise_choices(stage, lanes, target)
    if not choices:
        return None
    best = min(choices, key=lambda choice: choice.cost)
    kept = (x for x in stage.hinted.factors if x.buffer.space is MemorySpace.ARGUMENT)
    read = sum(footprint(x, stage.hinted.extents) for x in kept if is_invariant(x.buffer))
    tasks = task_count(max(best.cost, read * _STREAMING_COST), target)
    if best.wide is not None:
        packs_once = is_invariant(stage.factors[best.wide].buffer)
        return _Blocking(best, best.wide, lanes, tasks, target, packs_once).kernel(stage)
    stage, copies = with_last(stage, best.rows_axis, best.columns_axis, best.folded), []
    for which, factor in enumerate(stage.factors):
        if factor.buffer.fits_bfloat16 and best.folded is not None:
            copy, stage = _packed(stage, which, range(len(stage.extents)), grid=0)
            copies.append(copy)
    pieces = tiles(stage, best.rows, best.columns)
    return copies, kernel_of(
        [Nest(piece, lanes, best.folded is not None) for piece in pieces], tasks
    )


def _free_axis(stage: Stage, constant: Access) -> int | None:
    """The longest axis along which a factor stays the same."""
    axes = [axis for axis in stage.tileable_axes if not constant.varies(axis)]
    return max(reversed(axes), key=lambda axis: stage.extents[axis], default=None)


def _extent(stage: Stage, axis: int | None) -> int:
    return 1 if axis is None else stage.extents[axis]


@lru_cache(maxsize=1024)
def _best_tile(
    height: int, width: int, registers: int, is_tall_ragged: bool, is_wide_ragged: bool
) -> tuple[float, int, int]:
    """Cycles for one term of depth over `height` by `width` accumulators, and the tile for it."""

    def pieces(extent: int, size: int, is_ragged: bool) -> list[tuple[float, int]]:
        if is_ragged:  # The last tile is computed whole, and is half empty on average.
            return [((extent + (size - 1) / 2) / size, size)]
        return [(n, s) for n, s in ((extent // size, size), (1, extent % size)) if n and s]

    def cycles(rows: int, vectors: int) -> float:
        # Two multiply-adds and two loads a cycle, and four cycles before a sum can be added to.
        costs = [
            down * across * (max(r * v / 2, (r + v) / 2, 4) + 0.6 + 0.05 * r + 0.2 * v)
            for down, r in pieces(height, rows, is_tall_ragged)
            for across, v in pieces(width, vectors, is_wide_ragged)
        ]
        # Each shape of tile is more code, and uneven tasks. Many registers leave good even ones.
        return sum(costs) * (1 + len(costs) * registers / 512)

    return min(
        (cycles(rows, vectors), rows, vectors)
        for rows in range(1, min(height, _MOST_RAGGED_ROWS if is_tall_ragged else 12) + 1)
        for vectors in range(1, min(width, 8) + 1)
        # LLVM loads the next single value early, and spills unless a register is left for it.
        if rows * vectors + (vectors if rows > 1 else 1) + 2 <= registers
    )


def _tile_for(
    stage: Stage, axes: tuple[int | None, int | None], lanes: int, target: Target
) -> tuple[float, int, int]:
    """Cycles for each output and term of depth, and the rows and vectors of the best tile."""
    height, width = (_extent(stage.hinted, axis) for axis in axes)
    ragged = tuple(axis is not None and varies(stage.extents[axis]) for axis in axes)
    cycles, rows, vectors = _best_tile(height, math.ceil(width / lanes), target.registers, *ragged)
    return cycles / (height * width), rows, vectors


def _broadcast_choices(
    varying: Stage, lanes: int, target: Target, is_invariant: Callable[[Buffer], bool]
) -> Iterator[_Choice]:
    """Vectors of one factor times single values of the other."""
    stage = varying.hinted
    factors = stage.factors
    for axis in reversed(stage.tileable_axes):
        for wide, factor in enumerate(factors):
            if not factor.varies(axis) or factors[1 - wide].varies(axis):
                continue
            rows_axis = _free_axis(stage, factor)
            cycles, rows, vectors = _tile_for(varying, (rows_axis, axis), lanes, target)
            cost = cycles * stage.depth * stage.outputs
            cost += stores_cost(stage, axis, lanes)
            if any(_is_scattered(each, axis) for each in stage.targets(Write.SET)):
                cost += _SCATTER_COST * stage.outputs
            if not factor.is_contiguous(axis):
                each = _TRANSPOSE_COST / (8 if is_invariant(factor.buffer) else 1)
                cost += each * footprint(factor, stage.extents)
            yield _Choice(cost, rows_axis, axis, rows, vectors * lanes, wide)


def _is_scattered(target: Access, axis: int) -> bool:
    """Whether each lane would miss the cache."""
    return not target.is_contiguous(axis) and hint(target.buffer.nbytes) > _LAST_LEVEL_BYTES


def _folding_choices(varying: Stage, lanes: int, target: Target) -> Iterator[_Choice]:
    """Dot products, where both factors are contiguous along a reduced axis."""
    stage = varying.hinted
    left, right = stage.factors
    rows_axis, columns_axis = _free_axis(stage, right), _free_axis(stage, left)
    if rows_axis == columns_axis:
        return
    for axis in stage.reduced_axes:
        if left.is_contiguous(axis) and right.is_contiguous(axis):
            cycles, rows, columns = _tile_for(varying, (rows_axis, columns_axis), 1, target)
            turns = stage.depth / stage.extents[axis] * math.ceil(stage.extents[axis] / lanes)
            # Every operand is a whole vector, so a tile that outgrows the cache runs at its rate.
            streams = (rows + columns) * stage.depth * left.dtype.itemsize > _FIRST_LEVEL_BYTES / 2
            cost = cycles * turns * stage.outputs * (1.5 if streams else 1.1)
            cost += stage.outputs * HORIZONTAL_COST + stores_cost(stage, None, lanes)
            yield _Choice(cost, rows_axis, columns_axis, rows, columns, folded=axis)


def _lanewise_choices(varying: Stage, lanes: int, target: Target) -> Iterator[_Choice]:
    """Vectors of both factors, as in a depthwise convolution. A tile's rows share those of one."""
    stage = varying.hinted
    for axis in stage.tileable_axes:
        if all(factor.is_contiguous(axis) for factor in stage.factors):
            free = [each for x in stage.factors if (each := _free_axis(stage, x)) is not None]
            rows_axis = max(free, key=stage.extents.__getitem__, default=None)
            rows = even_size(_extent(varying, rows_axis), target.registers // 4)
            vectors = math.ceil(stage.extents[axis] / lanes)
            columns = even_size(vectors, min(target.registers // (2 * rows), 4)) * lanes
            loads = stage.outputs * stage.depth / stage.extents[axis] * vectors * (1 + 1 / rows)
            yield _Choice(
                0.7 * loads + stores_cost(stage, axis, lanes), rows_axis, axis, rows, columns
            )


class _Blocking(NamedTuple):
    """Walks the wide factor a block at a time, and runs all of the rows against each block."""

    choice: _Choice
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
        is_small = footprint(wide, hinted.extents) * wide.dtype.itemsize <= _BLOCK_BYTES // 2
        if is_small and batch == 1 and hinted.outputs >= hinted.extents[stage.rank - 1] ** 2:
            by_block = False
        packs_per_task = by_block and not self.is_invariant
        per_block = _BLOCK_BYTES // (hinted.depth * choice.columns * wide.dtype.itemsize)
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
                copy, block = _packed(block, self.wide, order, grid * packs_per_task)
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
            footprint(x, stage.extents) * x.dtype.itemsize
            for x in (stage.factors[self.wide], stage.factors[1 - self.wide])
        )
        is_long = stage.extents[stage.rank - 2] >= 16 * self.choice.rows
        return is_long and narrow > max(_LAST_LEVEL_BYTES, 2 * wide) and wide > _BLOCK_BYTES

    def _by_rows(self, stage: Stage) -> tuple[list[Stage], Kernel]:
        """Each task packs a block of rows, and runs all of the wide factor against it."""
        at, (_, _, _, rows, columns, *_) = stage.rank - 2, self.choice
        nbytes = hint(stage.depth) * rows * stage.factors[0].dtype.itemsize
        before, parts = [], []
        for strip in stage.cut(at + 1, columns):
            order = [*range(strip.rank - 1), *strip.reduced_axes, strip.rank - 1]
            copy, strip = _packed(strip, self.wide, order, grid=0)
            before.append(copy)
            for block in strip.cut(at, rows * max(_BLOCK_BYTES // nbytes, 4)):
                packing: list[Nest] = []
                if block.factors[1 - self.wide].strides[-1] != 1:
                    order = [*range(at + 1), *block.reduced_axes, *range(at + 1, block.rank)]
                    copy, block = _packed(block, 1 - self.wide, order, grid=at + 1)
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
        if not wide.is_contiguous(stage.rank - 1):
            return reuse > self.choice.rows and stage.extents[stage.rank - 1] > 1
        scattered = stage.reduced and abs(wide.strides[-1]) > 2 * self.choice.columns
        span = stage.depth * abs(wide.strides[-1]) * wide.dtype.itemsize
        # While it spans little more than the second-level cache, a copy repays only much reuse.
        tiles = 4 if span > 2 * _BLOCK_BYTES else 16
        return bool(scattered) and span > _FIRST_LEVEL_BYTES and reuse >= tiles * self.choice.rows

    def _with_narrow_packed(self, stage: Stage) -> tuple[list[Stage], Stage]:
        """Transposes the other factor if its long stride would put it all in a few cache sets."""
        which = 1 - self.wide
        hinted = stage.hinted
        narrow = hinted.factors[which]
        stride = stage.factors[which].strides[-1] * narrow.dtype.itemsize if stage.reduced else 0
        reuse = hinted.outputs * hinted.depth // footprint(narrow, hinted.extents)
        if (
            not stride
            or stride % 512
            or abs(hint(stride)) * hinted.extents[-1] < _BLOCK_BYTES
            or reuse < 64
        ):
            return [], stage
        copy, stage = _packed(stage, which, range(len(stage.extents)), grid=0)
        return [copy], stage


def _packed(stage: Stage, which: int, order: Sequence[int], grid: int) -> tuple[Stage, Stage]:
    """A stage that copies a factor into `order`, and the product reading the copy.

    With a grid, each task makes the part that it needs, in its own scratch.
    """
    assert isinstance(stage.body, Apply)
    factors = list(stage.factors)
    source = factors[which]
    copied = [n if a < grid or source.varies(a) else 1 for a, n in enumerate(stage.extents)]
    held = (1,) * grid + tuple(copied[grid:])
    space = MemorySpace.SCRATCH if grid else MemorySpace.ARENA
    buffer = Buffer(
        math.prod(held), BFLOAT16 if source.buffer.fits_bfloat16 else source.dtype, space
    )
    factors[which] = Access(buffer, 0, dense_strides(held, order))
    limits = [x for x in stage.limits if any(x.strides[a] for a, n in enumerate(copied) if n != 1)]
    copy = Stage(tuple(copied), (Store(factors[which], source),), limits=tuple(limits))
    return copy, replace(stage, body=stage.body._replace(operands=tuple(factors)))
