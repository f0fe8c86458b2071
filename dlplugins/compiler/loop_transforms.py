"""Loop transformations that every backend's schedule starts from. Each keeps a stage's result."""

from collections.abc import Iterable
from dataclasses import replace

from dlplugins.compiler import loop_ir as ir
from dlplugins.graph.sizes import ceil_div, hint, varies
from dlplugins.graph.spec import FLOAT64


def canonical(stage: ir.Stage, fixed: int = 0) -> ir.Stage:
    """Orders the axes after the first `fixed` as they lie in memory, and merges those that it can."""
    used = list(dict.fromkeys([*stage.in_memory, *stage.loads, *stage.limits]))
    guides = stage.targets(ir.Write.SET) + used
    if stage.body is not None:
        guides = ir.accesses(stage.body) + guides

    def merged(axes: Iterable[int]) -> list[tuple[int, int]]:
        axes = [axis for axis in axes if stage.extents[axis] != 1]
        guide = next((each for each in guides if all(each.strides[axis] for axis in axes)), None)
        groups: list[tuple[int, int]] = []
        for axis in sorted(axes, key=lambda axis: -abs(hint(guide.strides[axis])) if guide else 0):
            extent = stage.extents[axis]
            if groups and all(x.strides[groups[-1][0]] == x.strides[axis] * extent for x in used):
                extent *= groups.pop()[1]
            groups.append((axis, extent))
        return groups

    reduced = merged(stage.reduced_axes)
    kept = [*enumerate(stage.extents[:fixed]), *merged(range(fixed, stage.rank)), *reduced]
    order = [axis for axis, _ in kept]
    if order == list(range(len(stage.extents))):
        return stage  # Often so, and then its cached accesses serve again.
    rewriter = ir.Rewriter(lambda access: access.permuted(order))
    return rewriter.stage(stage, tuple(extent for _, extent in kept), len(reduced))


def even_size(extent: int, ideal: int) -> int:
    """A size for pieces, at most `ideal`, that leaves no remainder if one that is close does."""
    if varies(extent):
        return max(1, min(ideal, 4 * hint(extent)))
    ideal = max(1, min(ideal, extent))
    candidates = range(ideal, max(ideal // 2, ideal - 256), -1)
    return next((size for size in candidates if extent % size == 0), ideal)


def split_reduction(stage: ir.Stage, size: int) -> list[ir.Stage]:
    """Stages that reduce pieces of `size` along the first reduced axis, then one that joins them."""
    assert stage.body is not None
    axis, dtype = stage.rank, stage.body.dtype
    extent = stage.extents[axis]
    count, outputs = ceil_div(extent, size), stage.outputs
    partials = ir.Buffer(count * outputs, dtype)
    within = ir.dense_strides(stage.extents[:axis])

    stages, done = [], 0
    for piece in stage.cut(axis, size):
        order = [axis, *range(axis), *range(axis + 1, len(piece.extents))]
        piece = piece.permuted(order, stage.reduced)
        target = ir.Access(partials, done * outputs, (outputs, *within, *[0] * stage.reduced))
        done += piece.extents[0]
        stages.append(canonical(piece.with_stores([ir.Store(target, ir.Accumulator(dtype))])))

    wide = FLOAT64 if dtype.kind == "f" else dtype
    last = stage.permuted([*range(axis), None], reduced=1)
    stores = stores_from(last, ir.Accumulator(wide))
    body = ir.converted(ir.Access(partials, 0, (*within, outputs)), wide)
    extents = (*stage.extents[:axis], count)
    return [*stages, replace(last, extents=extents, body=body, stores=stores)]


def stores_from(stage: ir.Stage, total: ir.Expr) -> tuple[ir.Store, ...]:
    """A stage's stores, reading `total` in place of its own accumulator."""
    rewriter = ir.Rewriter(
        on_accumulator=lambda accumulator: ir.converted(total, accumulator.dtype)
    )
    return rewriter.stage(stage).stores
