"""Turns each stage into a CPU kernel, as a pure function of the stage and the target."""

import math
from collections.abc import Sequence
from itertools import chain

from dlplugins.backends.cpu.products import product_kernel
from dlplugins.backends.cpu.target import Target
from dlplugins.backends.cpu.tiling import kernel_of, map_nests, reduction_nests, task_count
from dlplugins.compiler.dependences import Unit
from dlplugins.compiler.lazy import footprint
from dlplugins.compiler.loop_ir import Buffer, Callback, Loop, MemorySpace, Stage, Statement
from dlplugins.compiler.loop_transforms import canonical, even_size, split_reduction
from dlplugins.compiler.memory_plan import Kernel, Scheduled
from dlplugins.graph.sizes import hint, usually_within, varies

# A longer reduction is made in pieces: they fit in cache, share out, and keep rounding small.
_LONGEST_PRODUCT = 4096
_LONGEST_REDUCTION = 32768
_MOST_PARTIALS = 1 << 24
_SHARED_WEIGHT_BYTES = 512 * 1024
_PAGE = 4096


def schedule(statements: Sequence[Statement], target: Target) -> list[Scheduled]:
    return _scheduled(statements, target, changing=None)[0]


def _scheduled(
    statements: Sequence[Statement], target: Target, changing: set[Buffer] | None
) -> tuple[list[Scheduled], list[Stage]]:
    """The kernels, and the packing to hoist out of their loop, in which `changing` change."""
    scheduled: list[Scheduled] = []
    hoisted: list[Stage] = []

    def is_invariant(buffer: Buffer) -> bool:
        return changing is not None and buffer not in changing

    def add_packing(copies: Sequence[Stage]) -> None:
        for copy in copies:
            if all(is_invariant(load.buffer) for load in copy.loads):
                hoisted.append(copy)
            else:
                scheduled.append(_kernel(canonical(copy), target))

    for statement in statements:
        if isinstance(statement, Loop):
            inner = target._replace(threads=1) if statement.parallel else target
            varying = _changing_in(statement) if statement.length != 1 else None
            body, copies = _scheduled(statement.body, inner, varying)
            add_packing(copies)
            scheduled.append(statement.with_body(body))
        elif isinstance(statement, Stage):
            for stage in map(canonical, _shortened(canonical(statement))):
                product = product_kernel(stage, target, is_invariant) if stage.factors else None
                copies, kernel = product or ([], _kernel(stage, target))
                add_packing(copies)
                scheduled.append(kernel._replace(stage=stage))
        else:
            assert isinstance(statement, Callback), "the CPU calls no library"
            scheduled.append(statement)
    return scheduled, hoisted


def _changing_in(loop: Statement) -> set[Buffer]:
    """The buffers that may differ between turns: those written, slices, and slices' parents."""
    unit = Unit(loop)
    return unit.written | {*unit.slices, *map(unit.root, unit.slices)}


def _kernel(stage: Stage, target: Target) -> Kernel:
    nests, cost = (map_nests if stage.body is None else reduction_nests)(stage, target)
    return kernel_of(nests, 1 if stage.scatters else task_count(cost, target))


def _piece_size(stage: Stage) -> int | None:
    """How much of the first reduced axis a piece takes, if the stage is made in pieces.

    It depends on the shape alone, so that no result depends on the threads.
    """
    if not stage.reduced:
        return None
    longest = _LONGEST_PRODUCT if stage.factors else _LONGEST_REDUCTION
    if not usually_within(stage.depth, longest):
        extent, hinted = stage.extents[stage.rank], stage.hinted
        most, usual = _MOST_PARTIALS // hinted.outputs, hinted.extents[stage.rank]
        size = even_size(extent, usual * longest // (2 * hinted.depth))
        return max(size, math.ceil(usual / most)) if most > 1 else None
    if varies(stage.extents[stage.rank]):
        return None
    stage = stage.hinted
    extent, factors = stage.extents[stage.rank], stage.factors
    # Threads that share out the columns of a weight with short rows prefetch each other's cache
    # lines. Halving the rows instead leaves each thread the half that it also updates.
    for factor in factors:
        row, size = factor.strides[stage.rank], footprint(factor, stage.extents)
        is_large = size >= max(_SHARED_WEIGHT_BYTES / factor.dtype.itemsize, 8 * stage.outputs)
        if is_large and row * extent == size and row * factor.dtype.itemsize <= _PAGE:
            return math.ceil(extent / 2) if factor.buffer.space is MemorySpace.ARGUMENT else None
    return None


def _shortened(stage: Stage) -> list[Stage]:
    if (size := _piece_size(stage)) is None:
        return [stage]
    *pieces, joining = split_reduction(stage, size)
    # A piece that a ragged end skips would leave its partial result unwritten.
    shortened = (
        _shortened(each) if hint(each.depth) > _LONGEST_PRODUCT and not each.limits else [each]
        for each in pieces
    )
    return [*chain.from_iterable(shortened), joining]
