"""The schedule of `x @ x.T`, which computes one triangle, in strips of columns.

A task keeps its strip's sums, and makes the stage's stores again at their mirror image. So whatever
is fused onto the product need not be symmetric.
"""

from collections.abc import Callable
from dataclasses import replace

from dlplugins.backends.cpu.packing import is_converted, packed
from dlplugins.backends.cpu.products import product_kernel
from dlplugins.backends.cpu.target import Target
from dlplugins.backends.cpu.tiling import MOST_TURNED_COST, lanes_of, map_nests
from dlplugins.backends.llvm.costs import arithmetic_cost
from dlplugins.compiler.loop_ir import (
    Access,
    Accumulator,
    Apply,
    Buffer,
    MemorySpace,
    Rewriter,
    Stage,
    Store,
)
from dlplugins.compiler.memory_plan import Kernel, Nest, Part
from dlplugins.graph.sizes import ceil_div, varies

_FEWEST_STRIPS, _MOST_STRIPS = 4, 8
"""Each has code of its own."""
_LEAST_DEPTH = 64
"""Fewer terms cost less than the mirroring."""


def _is_symmetric(stage: Stage) -> bool:
    if (stage.rank, stage.reduced) != (2, 1) or stage.limits or stage.scatters:
        return False
    assert isinstance(stage.body, Apply)
    left, right, *scales = stage.body.operands
    if scales or varies(*stage.extents, *(n for x in stage.pointers for n in x.strides)):
        return False
    swapped = Rewriter(lambda x: x.permuted([1, 0, 2])).expr(right)
    return stage.extents[0] == stage.extents[1] and left == swapped


def _region(stage: Stage, rows: range, columns: range) -> Stage:
    def shifted(x: Access) -> Access:
        return x.restrided(x.strides, rows.start * x.strides[0] + columns.start * x.strides[1])

    return Rewriter(shifted).stage(stage, (len(rows), len(columns), stage.depth))


def _mirrored(stage: Stage, strip: Buffer, spare: Buffer) -> list[Stage]:
    """Its stores alone, of the sums below the strip's square. Only light work can turn them itself."""
    shape, stages = stage.extents[:2], []
    sums = Access(strip, shape[0] ** 2, (1, shape[0]))
    if arithmetic_cost(stage.values) > MOST_TURNED_COST:
        stages.append(Stage(shape, (Store(turned := Access(spare, 0, (shape[1], 1)), sums),)))
        sums = turned
    rewriter = Rewriter(lambda x: x.permuted([0, 1]), lambda _: sums)
    return [*stages, rewriter.stage(Stage(shape, stage.stores))]


def _folds(kernel: Kernel) -> bool:
    return any(nest.folds for part in kernel.parts for nest in part.nests)


def symmetric_kernel(
    stage: Stage, whole: Kernel, target: Target, is_invariant: Callable[[Buffer], bool]
) -> tuple[list[Stage], Kernel] | None:
    """In place of `whole`, where that pays. It adds in the same order, and so gives the same bits."""
    if not _is_symmetric(stage) or _folds(whole) or stage.depth < _LEAST_DEPTH:
        return None
    side, panel = stage.extents[0], 2 * lanes_of(stage, target)
    width = ceil_div(side, panel * _MOST_STRIPS) * panel
    starts = list(range(0, side, width))
    if len(starts) < max(_FEWEST_STRIPS, 2 * target.threads) or is_invariant(
        stage.factors[0].buffer
    ):
        return None
    before, narrow = [], int(stage.factors[1].varies(0))
    # Once, and not for each strip.
    if stage.factors[narrow].strides[-1] != 1 or is_converted(stage, narrow):
        copy, stage = packed(stage, narrow, range(3), grid=0)
        before.append(copy)
    assert stage.body
    alone, dtype, parts = target._replace(threads=1), stage.body.dtype, []
    sums = Access(Buffer(side * width, dtype, MemorySpace.SCRATCH), 0, (width, 1, 0))
    spare = replace(sums.buffer)
    # Long strips and short ones alternate, so that threads start with even shares.
    for start in (starts.pop(-(at % 2)) for at in range(len(starts))):
        own, rest = range(start, min(start + width, side)), range(start + width, side)
        strip = _region(stage, range(start, side), own)
        strip = strip.with_stores([*strip.stores, *[Store(sums, Accumulator(dtype))] * bool(rest)])
        found = product_kernel(strip, alone, is_invariant)
        if found is None or _folds(found[1]) or any(part.tasks != 1 for part in found[1].parts):
            return None
        nests: list[Nest] = [x for copy in found[0] for x in map_nests(copy, alone)[0]]
        nests += [nest for part in found[1].parts for nest in part.nests]
        if rest:
            for each in _mirrored(_region(stage, own, rest), sums.buffer, spare):
                nests += map_nests(each, alone)[0]
        parts.append(Part(0, nests))
    return before, Kernel(parts, whole.parallel)
