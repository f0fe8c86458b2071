"""Tiling and its costs on a CPU, and the schedule of a stage that is not a product."""

import math
from collections.abc import Iterable, Sequence

from dlplugins.backends.cpu.target import Target
from dlplugins.backends.llvm.costs import FUNCTION_COSTS, arithmetic_cost
from dlplugins.compiler.loop_ir import Access, Stage, Write, accesses, functions
from dlplugins.compiler.loop_transforms import canonical, even_size
from dlplugins.compiler.memory_plan import Kernel, Nest, Part
from dlplugins.graph.arrays import CACHE_LINE
from dlplugins.graph.sizes import divides, hint, varies

# Costs are in cycles. They only rank schedules, so rough figures do.
SMALLEST_TASK = 2500
TASKS_PER_THREAD = 8
HORIZONTAL_COST = 5
MOST_TURNED_COST = 4


def interleaving(stage: Stage) -> int:
    """How many vectors to compute at once. One alone waits on itself through a long series."""
    return 2 if any(FUNCTION_COSTS.get(name, 0) >= 10 for name in functions(stage.values)) else 1


def memory_cost(touched: Iterable[Access], axis: int | None, width: int) -> float:
    """The cost of moving a vector along `axis`. What is not contiguous moves a lane at a time."""
    apart = (axis is not None and x.varies(axis) and not x.is_contiguous(axis) for x in touched)
    return sum(width if is_apart else 0.6 for is_apart in apart)


def stores_cost(stage: Stage, axis: int | None, lanes: int) -> float:
    """The cost of all of a stage's stores, with vectors along `axis`."""
    in_body = set(accesses(stage.body)) if stage.body else set()
    touched = [each for each in stage.in_memory if each not in in_body]
    extent = 1 if axis is None else stage.extents[axis]
    each = arithmetic_cost(stage.values)
    each += memory_cost(touched, axis, min(lanes, extent))
    return stage.outputs / extent * math.ceil(extent / lanes) * each


def lanes_of(stage: Stage, target: Target) -> int:
    if stage.body is not None:
        return target.vector_bytes // max(stage.body.dtype.itemsize, 4)
    moving = [each for each in stage.in_memory if any(each.strides) and not each.is_counter]
    narrowest = min((each.dtype.itemsize for each in moving if each.dtype.kind != "b"), default=4)
    return target.vector_bytes // max(narrowest, 4)


def with_last(
    stage: Stage, rows: int | None, columns: int | None, folded: int | None = None
) -> Stage:
    """Moves two axes, or new ones, to the end of those not reduced, and `folded` to the very end."""
    loops = [axis for axis in range(stage.rank) if axis not in (rows, columns)]
    reduced = sorted(stage.reduced_axes, key=lambda axis: axis == folded)
    return stage.permuted([*loops, rows, columns, *reduced])


def tiles(stage: Stage, rows: int, columns: int) -> list[Stage]:
    """Cuts the last two axes that are not reduced into tiles."""
    at = stage.rank - 2
    pieces = (piece for strip in stage.cut(at + 1, columns) for piece in strip.cut(at, rows))
    return [with_last(piece, at + 1, at + 3) for piece in pieces]


def task_count(cost: float, target: Target) -> int:
    if target.threads == 1 or cost < 3 * SMALLEST_TASK:
        return 1
    return min(int(cost / SMALLEST_TASK), TASKS_PER_THREAD * target.threads)


def distributed(nest: Nest, tasks: float) -> list[Part]:
    """Makes about `tasks` tasks from a nest's outer loops."""
    stage = nest.stage
    for axis in range(stage.rank - 2):
        extent = stage.extents[axis]
        if tasks < 2:
            return [Part(axis, [nest])]
        if hint(extent) >= tasks:
            pieces = stage.cut(axis, even_size(extent, math.ceil(hint(extent) / tasks)))
            return [Part(axis + 1, [Nest(piece, nest.lanes, nest.folds)]) for piece in pieces]
        tasks /= max(hint(extent), 1)
    return [Part(stage.rank - 2, [nest])]


def kernel_of(nests: Sequence[Nest], tasks: int) -> Kernel:
    shares = [max(hint(nest.stage.outputs), 1) for nest in nests]
    pairs = zip(nests, shares, strict=True)
    parts = [part for nest, n in pairs for part in distributed(nest, tasks * n / sum(shares))]
    return Kernel(parts, parallel=tasks > 1)


def map_nests(stage: Stage, target: Target, fixed: int = 0) -> tuple[list[Nest], float]:
    """The nests of a stage that reduces nothing, and their cost."""
    stage = canonical(stage, fixed)
    lanes, hinted = lanes_of(stage, target), stage.hinted
    candidates = [*range(stage.rank - 1, fixed - 1, -1)] or [None]
    axis = min(candidates, key=lambda axis: stores_cost(hinted, axis, lanes))
    cost = stores_cost(hinted, axis, lanes)
    if axis is not None and (turned := _square_axes(hinted, fixed, lanes)):
        rows = min(CACHE_LINE // target.vector_bytes, hinted.extents[turned[0]] // lanes) * lanes
        squares = tiles(with_last(stage, *turned), rows, lanes)
        return [Nest(piece, lanes) for piece in squares], cost / 2
    extent = 1 if axis is None else stage.extents[axis]
    lanes *= interleaving(stage) if divides(2 * lanes, extent) or hint(extent) > 16 * lanes else 1
    is_short = not varies(extent) and extent < 2 * lanes
    pieces = tiles(with_last(stage, None, axis), 1, 2 * lanes if is_short else lanes)
    return [Nest(piece, lanes) for piece in pieces], cost


def _square_axes(stage: Stage, fixed: int, lanes: int) -> tuple[int, int] | None:
    """For light work whose loads and stores run along different axes: that of each, in turn."""
    axes = [axis for axis in range(fixed, stage.rank) if stage.extents[axis] >= lanes]
    targets = stage.targets(Write.SET)
    columns = next((a for a in axes if all(each.is_contiguous(a) for each in targets)), None)
    if (
        columns is None
        or not targets
        or stage.scatters
        or arithmetic_cost(stage.values) > MOST_TURNED_COST
    ):
        return None
    direct = [each for each in stage.loads if not each.indices]
    crossing = [each for each in direct if each.varies(columns) and not each.is_contiguous(columns)]
    return next(((a, columns) for a in axes for each in crossing if each.is_contiguous(a)), None)


def reduction_nests(stage: Stage, target: Target) -> tuple[list[Nest], float]:
    """The nests of a reduction, with vectors across its results or along what it reduces."""
    lanes, hinted = lanes_of(stage, target), stage.hinted
    assert hinted.body is not None
    loads, arithmetic = set(accesses(hinted.body)), arithmetic_cost([hinted.body]) + 0.5

    def cost(axis: int | None) -> float:
        extent = 1 if axis is None else hinted.extents[axis]
        vectors = hinted.outputs * hinted.depth / extent * math.ceil(extent / lanes)
        inner = vectors * (arithmetic + memory_cost(loads, axis, min(lanes, extent)))
        if axis is not None and axis >= stage.rank:
            return inner + hinted.outputs * HORIZONTAL_COST + stores_cost(hinted, None, lanes)
        return inner + stores_cost(hinted, axis, lanes)

    axis = min(reversed([*stage.tileable_axes, *stage.reduced_axes]), key=cost, default=None)
    # Several accumulators hide the latency of combining, where the body is too light to.
    unroll = 4 if arithmetic < 4 else 1
    if axis is not None and axis >= stage.rank:
        wide = lanes * unroll if hinted.extents[axis] >= 4 * lanes * unroll else lanes
        return [Nest(with_last(stage, None, None, axis), wide, folds=True)], cost(axis)
    pieces = tiles(with_last(stage, None, axis), 1, lanes * unroll)
    return [Nest(piece, lanes) for piece in pieces], cost(axis)
