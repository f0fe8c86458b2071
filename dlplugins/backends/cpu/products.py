"""The schedule of a product: its vector axis and its register tile."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache

from dlplugins.backends.cpu import packing
from dlplugins.backends.cpu.dots import sums_integers
from dlplugins.backends.cpu.packing import Blocking, Choice, packed
from dlplugins.backends.cpu.target import Target
from dlplugins.backends.cpu.tiling import (
    HORIZONTAL_COST,
    kernel_of,
    lanes_of,
    stores_cost,
    task_count,
    tiles,
    with_last,
)
from dlplugins.compiler.lazy import footprint
from dlplugins.compiler.loop_ir import (
    Access,
    Buffer,
    MemorySpace,
    Stage,
    Write,
)
from dlplugins.compiler.loop_transforms import even_size
from dlplugins.compiler.memory_plan import Kernel, Nest
from dlplugins.graph.sizes import hint, varies

_TRANSPOSE_COST, _SCATTER_COST, _CONVERSION_COST = 0.7, 4, 0.2
_STREAMING_COST = 0.3  # Of a weight that comes from memory.
_MOST_RAGGED_ROWS = 8  # Each needs a general register for its address.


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
        return Blocking(best, best.wide, lanes, tasks, target, packs_once).kernel(stage)
    stage, copies = with_last(stage, best.rows_axis, best.columns_axis, best.folded), []
    for which, factor in enumerate(stage.factors):
        if factor.buffer.fits_bfloat16 and best.folded is not None:
            copy, stage = packed(stage, which, range(len(stage.extents)), grid=0, is_kept=True)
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
    # Whole numbers are summed in registers of their own, and then scaled into the totals.
    registers = target.registers // 2 + 1 if sums_integers(stage) else target.registers
    cycles, rows, vectors = _best_tile(height, math.ceil(width / lanes), registers, *ragged)
    return cycles / (height * width), rows, vectors


def _broadcast_choices(
    varying: Stage, lanes: int, target: Target, is_invariant: Callable[[Buffer], bool]
) -> Iterator[Choice]:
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
            if packing.is_converted(stage, 1 - wide):
                cost += _CONVERSION_COST * footprint(factors[1 - wide], stage.extents)
            yield Choice(cost, rows_axis, axis, rows, vectors * lanes, wide)


def _is_scattered(target: Access, axis: int) -> bool:
    """Whether each lane would miss the cache."""
    return not target.is_contiguous(axis) and hint(target.buffer.nbytes) > packing.LAST_LEVEL_BYTES


def _folding_choices(varying: Stage, lanes: int, target: Target) -> Iterator[Choice]:
    """Dot products, where both factors are contiguous along a reduced axis."""
    stage = varying.hinted
    left, right = stage.factors
    rows_axis, columns_axis = _free_axis(stage, right), _free_axis(stage, left)
    if rows_axis == columns_axis or sums_integers(stage):
        return
    for axis in stage.reduced_axes:
        if left.is_contiguous(axis) and right.is_contiguous(axis):
            cycles, rows, columns = _tile_for(varying, (rows_axis, columns_axis), 1, target)
            turns = stage.depth / stage.extents[axis] * math.ceil(stage.extents[axis] / lanes)
            # Every operand is a whole vector, so a tile that outgrows the cache runs at its rate.
            streams = (
                rows + columns
            ) * stage.depth * left.dtype.itemsize > packing.FIRST_LEVEL_BYTES / 2
            cost = cycles * turns * stage.outputs * (1.5 if streams else 1.1)
            cost += stage.outputs * HORIZONTAL_COST + stores_cost(stage, None, lanes)
            yield Choice(cost, rows_axis, columns_axis, rows, columns, folded=axis)


def _lanewise_choices(varying: Stage, lanes: int, target: Target) -> Iterator[Choice]:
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
            yield Choice(
                0.7 * loads + stores_cost(stage, axis, lanes), rows_axis, axis, rows, columns
            )
