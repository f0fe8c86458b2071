"""Shares a stage out among blocks, threads and registers: a pure function of stage and target."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from toolz import groupby

from dlplugins.backends.cuda.cost_model import Load, Problem, best_split
from dlplugins.backends.cuda.target import MEMORY_LATENCY, VECTOR_BYTES, WARP, Target
from dlplugins.backends.llvm.costs import arithmetic_cost
from dlplugins.compiler.loop_ir import Access, Buffer, Expr, Stage, accesses

# One thread takes about this many cycles for each that a CPU's vector does.
_SERIAL = 16
_PICKS_PER_OWNER = 8
_ANYWHERE = 1 << 20
"""The stride, in bytes, of what an index picks."""


class Group(NamedTuple):
    """Axes that count as one. A task covers `tile` runs of it, each with a thread a position."""

    axes: tuple[int, ...]
    size: int
    threads: int
    tile: int = 1
    vector_load: Access | None = None
    """If there is one, each thread's positions come in vectors of it."""

    @property
    def span(self) -> int:
        return self.threads * self.tile

    @property
    def tasks(self) -> int:
        return -(-self.size // self.span)


class Nest(NamedTuple):
    """A stage with its schedule. A block does one task at a time.

    Threads are numbered through `slices`, the groups, and `lanes`. The first and last of those
    share the reduced `axis`, and each takes `vector` neighbours from it at a turn. Lanes join
    their totals within a warp, and slices through shared memory.
    """

    stage: Stage
    groups: tuple[Group, ...]
    cycles: float
    axis: int | None = None
    lanes: int = 1
    slices: int = 1
    vector: int = 1
    vector_loads: tuple[Access, ...] = ()
    unroll: int = 1

    @property
    def tasks(self) -> int:
        return math.prod(group.tasks for group in self.groups)

    @property
    def threads(self) -> int:
        return self.slices * self.lanes * math.prod(group.threads for group in self.groups)

    @property
    def exchange_bytes(self) -> int:
        """The shared memory through which totals pass to the threads that store them."""
        body = self.stage.body
        if body is None or self.slices * math.prod(group.tile for group in self.groups) == 1:
            return 0
        return self.slices * math.prod(group.span for group in self.groups) * body.dtype.itemsize


def nest_of(stage: Stage, target: Target, unaligned: Collection[Buffer] = ()) -> Nest:
    """The best schedule of a stage. To keep it within one block, give `one_block(target)`."""
    if stage.scatters:
        return _scatter_nest(stage, target)
    if stage.body is None:
        return _map_nest(stage, target)
    return _Reduction(stage, stage.body, unaligned).best_nest(target)


def one_block(target: Target) -> Target:
    return target._replace(processors=1, resident=1)


def _map_nest(stage: Stage, target: Target) -> Nest:
    arithmetic = arithmetic_cost(stage.values)
    touched = sum(any(each.strides) or bool(each.indices) for each in stage.in_memory)
    threads, at_once = min(stage.outputs, target.threads), target.processors * target.resident
    # Light work waits on memory, so a thread that has several elements loads them together.
    tile = min(-(-stage.outputs // (threads * at_once)), 4 if arithmetic < 12 else 1)
    group = Group(tuple(range(stage.rank)), stage.outputs, threads, tile)
    issued = stage.outputs / target.processors * (touched * 4 + arithmetic * 1.5) / WARP
    waited = -(-group.tasks // at_once) * (MEMORY_LATENCY + arithmetic * _SERIAL)
    return Nest(stage, (group,), issued + waited)


def scatter_groups(stage: Stage) -> tuple[Group, Group, Group]:
    """A scatter's pieces, each with a result of its own; the picks of a piece; and the columns."""
    ((target, *_),) = stage.stores
    roles: tuple[list[int], ...] = [], [], []
    for axis in range(stage.rank):
        is_indexed = any(index.varies(axis) for index, _ in target.indices)
        roles[1 if not target.strides[axis] else 0 if is_indexed else 2].append(axis)
    pieces, picks, columns = (
        Group(tuple(axes), math.prod(stage.extents[axis] for axis in axes), threads)
        for axes, threads in zip(roles, (1, WARP, WARP), strict=True)
    )
    return pieces, picks, columns


def _scatter_nest(stage: Stage, target: Target) -> Nest:
    """The one group counts warps. Each owns some rows of one piece, for a run of columns."""
    pieces, picks, columns = scatter_groups(stage)
    rows = stage.stores[0].target.buffer.size // (columns.size * pieces.size)
    warps, each_owner = target.threads // WARP, pieces.size * columns.tasks
    at_once = target.processors * target.resident
    owners = max(1, min(rows, at_once * warps // each_owner, picks.size // _PICKS_PER_OWNER))
    group = Group((), owners * each_owner, min(warps, owners * each_owner))
    cycles = -(-group.tasks // at_once) * MEMORY_LATENCY * (picks.size / owners + picks.tasks)
    return Nest(stage, (group,), cycles, lanes=WARP)


def _grouped_axes(stage: Stage) -> list[tuple[tuple[int, ...], bool]]:
    """Each group, and whether a tile along it reuses loads. The last runs along the stores."""
    if not stage.factors:
        return [(tuple(range(stage.rank)), False)]
    by_factors: dict[tuple[bool, ...], list[int]]
    by_factors = groupby(lambda a: tuple(x.varies(a) for x in stage.factors), range(stage.rank))
    groups = []
    for varying, axes in by_factors.items():
        guide = stage.factors[varying.index(True) if any(varying) else 0]
        axes.sort(key=lambda axis: -abs(guide.strides[axis]))
        groups.append((tuple(axes), sum(varying) == 1))
    strides = stage.result.strides
    return sorted(groups, key=lambda group: -min(abs(strides[axis]) for axis in group[0]))


def vector_width(load: Access) -> int:
    return VECTOR_BYTES // load.dtype.itemsize


class _Reduction:
    """Puts a reduction to the cost model, once for each reduced axis that threads might share."""

    def __init__(self, stage: Stage, body: Expr, unaligned: Collection[Buffer]) -> None:
        self._stage, self._body, self._unaligned = stage, body, unaligned
        self._grouped, self._loads = _grouped_axes(stage), list(dict.fromkeys(accesses(body)))

    def best_nest(self, target: Target) -> Nest:
        stage, width = self._stage, min([4, *map(vector_width, self._loads)])
        nests = []
        for axis in stage.reduced_axes:
            wide = [e for e in self._loads if vector_width(e) == width and self._is_vector(e, axis)]
            nests += [self._nest(target, axis, each) for each in ([[], wide] if wide else [[]])]
        return min(nests or [self._nest(target, None, [])], key=lambda nest: nest.cycles)

    def _is_vector(self, load: Access, axis: int) -> bool:
        others = [stride for each, stride in enumerate(load.strides) if each != axis]
        if load.indices or load.is_counter or load.buffer in self._unaligned:
            return False
        multiples = (load.offset, self._stage.extents[axis], *others)
        return load.strides[axis] == 1 and not any(n % vector_width(load) for n in multiples)

    def _described(self, access: Access, axis: int | None, is_vector: bool) -> Load:
        def stride_along(axes: Sequence[int]) -> int:
            if any(index.varies(each) for index, _ in access.indices for each in axes):
                return _ANYWHERE
            strides = (abs(access.strides[each]) for each in reversed(axes))
            return next(filter(None, strides), 0) * access.dtype.itemsize

        tiled = [(at, axes) for at, (axes, is_tiled) in enumerate(self._grouped) if is_tiled]
        vector_groups = (at for at, axes in tiled if self._is_vector(access, axes[-1]))
        return Load(
            itemsize=access.dtype.itemsize,
            nbytes=access.buffer.nbytes,
            strides=tuple(stride_along(axes) for axes, _ in self._grouped),
            reduced_stride=stride_along([] if axis is None else [axis]),
            is_vector=is_vector,
            vector_group=next(vector_groups, None),
        )

    def _nest(self, target: Target, axis: int | None, wide: list[Access]) -> Nest:
        stage, loads = self._stage, self._loads
        after = [each for each in stage.in_memory if each not in loads and any(each.strides)]
        extent = 1 if axis is None else stage.extents[axis]
        problem = Problem(
            sizes=tuple(math.prod(stage.extents[a] for a in axes) for axes, _ in self._grouped),
            tiled=tuple(is_tiled for _, is_tiled in self._grouped),
            extent=extent,
            repeats=stage.depth // extent,
            vector=vector_width(wide[0]) if wide else 1,
            itemsize=self._body.dtype.itemsize,
            loads=tuple(self._described(each, axis, each in wide) for each in loads),
            stores=tuple(self._described(each, axis, False) for each in after),
            term=1 if stage.factors else 1 + 2.5 * arithmetic_cost([self._body]),
            ending=_SERIAL * arithmetic_cost(stage.values),
        )
        cycles, lanes, slices, threads, tiles, unroll = best_split(problem, target)
        along = zip(loads, (each.vector_group for each in problem.loads), strict=True)
        by_group = {at: x for x, at in along if at is not None and tiles[at] >= vector_width(x)}
        groups = tuple(
            Group(axes, problem.sizes[at], threads[at], tiles[at], by_group.get(at))
            for at, (axes, _) in enumerate(self._grouped)
        )
        return Nest(stage, groups, cycles, axis, lanes, slices, problem.vector, tuple(wide), unroll)
