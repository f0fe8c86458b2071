"""Turns each stage into a CPU kernel, as a pure function of the stage and the target."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import NamedTuple

from dlplugins.backends.cpu.caches import caches
from dlplugins.backends.cpu.dots import on_words
from dlplugins.backends.cpu.products import product_kernel
from dlplugins.backends.cpu.symmetric import symmetric_kernel
from dlplugins.backends.cpu.target import Target
from dlplugins.backends.cpu.tiling import kernel_of, map_nests, reduction_nests, task_count
from dlplugins.compiler.dependences import Unit
from dlplugins.compiler.lazy import footprint
from dlplugins.compiler.loop_ir import (
    LIMIT,
    STATUS,
    Access,
    Barrier,
    Buffer,
    Callback,
    Loop,
    MemorySpace,
    Rewriter,
    Stage,
    Statement,
    walk,
)
from dlplugins.compiler.loop_transforms import canonical, even_size, split_reduction
from dlplugins.compiler.memory_plan import Kernel, Scheduled
from dlplugins.compiler.preparing import is_fixed
from dlplugins.graph.sizes import hint, usually_within, varies

# A longer reduction is made in pieces: they fit in cache, share out, and keep rounding small.
_LONGEST_PRODUCT = 4096
_LONGEST_REDUCTION = 32768
_MOST_PARTIALS = 1 << 24
_SHARED_WEIGHT_BYTES = caches().second // 2
_PAGE = 4096
# A packed copy that is kept takes memory. It gains little where each value is used many times.
_MOST_REUSE, _MOST_KEPT_BYTES, _LARGEST_HOISTED_BYTES = 512, 512 << 20, 64 << 20

_IsInvariant = Callable[[Buffer], bool]


def schedule(statements: Sequence[Statement], target: Target) -> list[Scheduled]:
    return _Scheduler().block(statements, target, lambda _: False)[0]


def schedule_with_steady(
    statements: Sequence[Statement], target: Target, steady: Collection[Buffer]
) -> tuple[list[Scheduled], list[Stage]]:
    """Also gives the packing of `steady` buffers, which is needed only when they have changed."""
    repaying: dict[Buffer, None] = {}
    for stage in (each.hinted for each in walk(statements) if isinstance(each, Stage)):
        for factor in (each for each in stage.factors if each.buffer.owner in steady):
            if stage.outputs * stage.depth <= _MOST_REUSE * footprint(factor, stage.extents):
                repaying[factor.buffer.owner] = None
    totals = accumulate(buffer.nbytes // (1 + buffer.fits_bfloat16) for buffer in repaying)
    chosen = {x for x, total in zip(repaying, totals, strict=True) if total <= _MOST_KEPT_BYTES}
    return _Scheduler().block(statements, target, lambda buffer: buffer.owner in chosen)


class _Template(NamedTuple):
    """The schedule of a stage, on buffers that stand for any of the same kinds."""

    kernels: list[Kernel]
    hoisted: list[Stage]
    """The packing that can be done once, before the loop around it."""


class _Scheduler:
    """Stages that differ only in their buffers, as those of repeated blocks do, are scheduled once."""

    def __init__(self) -> None:
        self._templates: dict[tuple[Stage, int], _Template] = {}
        self._stand_ins: dict[tuple[object, ...], Buffer] = {}
        self._invariant: set[Buffer] = set()

    def block(
        self,
        statements: Sequence[Statement],
        target: Target,
        is_invariant: _IsInvariant,
        is_in_loop: bool = False,
    ) -> tuple[list[Scheduled], list[Stage]]:
        """The kernels, and the packing to hoist out of their loop, or else out of the run."""
        scheduled: list[Scheduled] = []
        hoisted: list[Stage] = []
        for statement in statements:
            if isinstance(statement, Loop):
                inner = target._replace(threads=1) if statement.parallel else target
                body, copies = self.block(statement.body, inner, _invariants_of(statement), True)
                made: Sequence[Scheduled] = [statement.with_body(body)]
            elif isinstance(statement, Stage):
                made, copies = self._instance(statement, target, is_invariant)
            else:
                assert isinstance(statement, Callback | Barrier), "the CPU calls no library"
                made, copies = [statement] if isinstance(statement, Callback) else [], []
            for copy in copies:
                if all(is_invariant(load.buffer) for load in copy.loads) and (
                    is_in_loop or is_fixed(copy)
                ):
                    hoisted.append(copy)
                else:
                    packing = self._instance(copy, target, lambda _: False).kernels
                    scheduled += [kernel._replace(stage=None) for kernel in packing]
            scheduled += made
        return scheduled, hoisted

    def _instance(self, stage: Stage, target: Target, is_invariant: _IsInvariant) -> _Template:
        stand_ins = {STATUS: STATUS, LIMIT: LIMIT}
        for buffer in chain((x.buffer for x in stage.pointers), stage.written()):
            if buffer not in stand_ins:
                stand_ins[buffer] = self._stand_in(len(stand_ins), buffer, is_invariant(buffer))
        form = _on(stand_ins.__getitem__, stage)
        key = form, target.threads
        if (template := self._templates.get(key)) is None:
            template = _template(form, target, lambda buffer: buffer.owner in self._invariant)
            self._templates[key] = template
        bound = dict(zip(stand_ins.values(), stand_ins, strict=True))

        def actual(buffer: Buffer) -> Buffer:
            """Each instance has packed copies and partial sums of its own."""
            if buffer not in bound:
                bound[buffer] = replace(buffer, base=buffer.base and actual(buffer.base))
            return bound[buffer]

        kernels = [
            x._replace(bound={each: actual(each) for each in x.bound}) for x in template.kernels
        ]
        return _Template(kernels, [_on(actual, copy) for copy in template.hoisted])

    def _stand_in(self, number: int, like: Buffer, is_invariant: bool) -> Buffer:
        is_halved = like.fits_bfloat16 and is_invariant
        kind = number, like.size, like.dtype, like.space, is_invariant, is_halved
        if kind not in self._stand_ins:
            self._stand_ins[kind] = Buffer(like.size, like.dtype, like.space, None, is_halved)
            self._invariant.update([self._stand_ins[kind]] * is_invariant)
        return self._stand_ins[kind]


def _on(buffer_for: Callable[[Buffer], Buffer], stage: Stage) -> Stage:
    return Rewriter(lambda x: Access(buffer_for(x[0]), x[1], x[2], x[3])).stage(stage)


def _template(whole: Stage, target: Target, is_invariant: _IsInvariant) -> _Template:
    template = _Template([], [])

    def add(kernel: Kernel) -> None:
        stages = (nest.stage for part in kernel.parts for nest in part.nests)
        used = {each.buffer: each.buffer for stage in stages for each in stage.pointers}
        template.kernels.append(kernel._replace(bound=used))

    stages = map(canonical, on_words(canonical(whole), target))
    for stage in map(canonical, chain.from_iterable(map(_shortened, stages))):
        product = product_kernel(stage, target, is_invariant) if stage.factors else None
        product = product and (symmetric_kernel(stage, product[1], target, is_invariant) or product)
        copies, kernel = product or ([], _kernel(stage, target))
        for copy in copies:
            if all(is_invariant(load.buffer) for load in copy.loads):
                template.hoisted.append(copy)
            else:
                add(_kernel(canonical(copy), target))
        add(kernel._replace(stage=stage))
    return template


def _invariants_of(loop: Loop[Statement]) -> _IsInvariant:
    """What is written may differ between turns, as may slices and their parents."""
    if loop.length == 1:
        return lambda _: False
    unit = Unit(loop)
    changing = unit.written | {*unit.slices, *map(unit.root, unit.slices)}
    return lambda x: (
        changing.isdisjoint((x, x.base, x.owner)) and hint(x.nbytes) <= _LARGEST_HOISTED_BYTES
    )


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
