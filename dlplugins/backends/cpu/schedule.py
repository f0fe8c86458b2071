"""Gives each stage a schedule: a pure function of the stage and the target."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from dlplugins.backends.cpu.products import product_kernels
from dlplugins.backends.cpu.target import Target
from dlplugins.backends.cpu.tiling import (
    kernel_of,
    map_nests,
    reduction_nests,
    task_count,
)
from dlplugins.compiler.lazy import footprint
from dlplugins.compiler.loop_ir import (
    Buffer,
    Callback,
    Loop,
    MemorySpace,
    Stage,
    all_steps,
)
from dlplugins.compiler.memory_plan import Kernel
from dlplugins.compiler.reshaping import even_size, in_pieces, simplest

# A longer reduction is made in pieces: they fit in cache, share out, and keep rounding small.
_LONGEST_PRODUCT = 4096
_LONGEST_REDUCTION = 32768
_MOST_PARTIALS = 1 << 24
_SHARED_WEIGHT_BYTES = 512 * 1024
_PAGE = 4096


def schedule(steps: Sequence[Any], target: Target) -> list[Any]:
    scheduled, _ = _scheduled(steps, target, changing=None)
    return scheduled


def _scheduled(
    steps: Sequence[Any], target: Target, changing: set[Buffer] | None
) -> tuple[list[Any], list[Stage]]:
    """The steps, and the packing that can go before their loop, in which `changing` change."""
    scheduled: list[Any] = []
    hoisted: list[Stage] = []

    def is_invariant(buffer: Buffer) -> bool:
        return changing is not None and buffer not in changing

    def add_packing(copies: Sequence[Stage]) -> None:
        for copy in copies:
            if all(is_invariant(load.buffer) for load in copy.loads):
                hoisted.append(copy)
            else:
                scheduled.append(_kernel(simplest(copy), target))

    for step in steps:
        if isinstance(step, Loop):
            inner = target._replace(threads=1) if step.parallel else target
            body, copies = _scheduled(
                step.body, inner, _changing_in(step) if step.length > 1 else None
            )
            add_packing(copies)
            scheduled.append(replace(step, body=body))
        elif isinstance(step, Callback):
            scheduled.append(step)
        else:
            for stage in map(simplest, _shortened(simplest(step))):
                product: Any = stage.factors and product_kernels(stage, target, is_invariant)
                *copies, kernel = product or [_kernel(stage, target)]
                add_packing(copies)
                scheduled.append(kernel._replace(stage=stage))
    return scheduled, hoisted


def _changing_in(loop: Loop) -> set[Buffer]:
    """Slices, what is written, and so too whatever a written slice is cut from."""
    steps = list(all_steps([loop]))
    slices = [piece for step in steps if isinstance(step, Loop) for piece in step.slices]
    changing = {buffer for step in steps for buffer in step.written()}
    return changing | {buffer for piece in slices for buffer in (piece.buffer, piece.parent)}


def _kernel(stage: Stage, target: Target) -> Kernel:
    nests, cost = (map_nests if stage.body is None else reduction_nests)(stage, target)
    return kernel_of(nests, 1 if stage.scatters else task_count(cost, target))


def _piece_size(stage: Stage) -> int | None:
    """How much of the first reduced axis a piece takes, if the stage is made in pieces.

    It depends on the shape alone, so that no result depends on the threads.
    """
    if not stage.reduced:
        return None
    extent, factors = stage.extents[stage.rank], stage.factors
    longest = _LONGEST_PRODUCT if factors else _LONGEST_REDUCTION
    if stage.depth > longest:
        most = _MOST_PARTIALS // stage.outputs
        size = even_size(extent, extent * longest // (2 * stage.depth))
        return max(size, math.ceil(extent / most)) if most > 1 else None
    # Threads that share out the columns of a weight with short rows prefetch each other's cache
    # lines. Halving the rows instead leaves each thread the half that it also updates.
    for factor in factors:
        row, size = factor.strides[stage.rank], footprint(factor, stage.extents)
        is_large = (
            size * factor.dtype.itemsize >= _SHARED_WEIGHT_BYTES and size >= 8 * stage.outputs
        )
        if is_large and row * extent == size and row * factor.dtype.itemsize <= _PAGE:
            return math.ceil(extent / 2) if factor.buffer.home is MemorySpace.ARGUMENT else None
    return None


def _shortened(stage: Stage) -> list[Stage]:
    if (size := _piece_size(stage)) is None:
        return [stage]
    *pieces, joining = in_pieces(stage, size)
    shortened = (_shortened(each) if each.depth > _LONGEST_PRODUCT else [each] for each in pieces)
    return [*chain.from_iterable(shortened), joining]
