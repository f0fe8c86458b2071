"""Shares a stage out among blocks, threads and registers: a pure function of stage and target."""

import math
from collections.abc import Collection
from typing import NamedTuple

from dlplugins.machines.cuda.search import Load, Problem, best_split
from dlplugins.machines.cuda.target import MEMORY_LATENCY, VECTOR_BYTES, WARP, Target
from dlplugins.machines.kernel import Access, Buffer, Home, Stage, Write, accesses
from dlplugins.machines.llvm.costs import arithmetic_cost

# One thread takes about this many cycles for each that a CPU's vector does.
_SERIAL = 16
_PICKS_PER_OWNER = 8
_MOST_SCANNED = 1 << 26


class Group(NamedTuple):
    """Axes that count as one. A task covers `tile` runs of it, each with a thread a position."""

    axes: tuple[int, ...]
    size: int
    threads: int
    tile: int = 1

    @property
    def span(self) -> int:
        return self.threads * self.tile

    @property
    def tasks(self) -> int:
        return -(-self.size // self.span)


class Nest(NamedTuple):
    """A stage with its schedule. A block does one task at a time.

    Threads are numbered through `slices`, the groups, and `lanes`. The first and last of those
    share the reduced `axis`, and each takes `vector` neighbours from it at a step. Lanes join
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
    """For one block alone, give a target that has one processor, and one block resident."""
    if stage.scatters:
        return _scatter_nest(stage, target)
    return (
        _map_nest(stage, target)
        if stage.body is None
        else _reduction_nest(stage, target, unaligned)
    )


def one_block(target: Target) -> Target:
    return target._replace(processors=1, resident=1)


def _map_nest(stage: Stage, target: Target) -> Nest:
    arithmetic = arithmetic_cost(store.value for store in stage.stores)
    touched = sum(any(each.strides) or bool(each.via) for each in stage.in_memory)
    threads, at_once = min(stage.outputs, target.threads), target.processors * target.resident
    # Light work waits on memory, so a thread that has several elements loads them together.
    tile = min(-(-stage.outputs // (threads * at_once)), 4 if arithmetic < 12 else 1)
    group = Group(tuple(range(stage.rank)), stage.outputs, threads, tile)
    issued = stage.outputs / target.processors * (touched * 4 + arithmetic * 1.5) / WARP
    waited = -(-group.tasks // at_once) * (MEMORY_LATENCY + arithmetic * _SERIAL)
    return Nest(stage, (group,), issued + waited)


def picked_axes(stage: Stage) -> tuple[int, ...]:
    """Those along which a scatter's indices choose where it stores."""
    ((target, *_),) = stage.stores
    return tuple(axis for axis in range(stage.rank) if not target.strides[axis])


def _scatter_nest(stage: Stage, target: Target) -> Nest:
    """Each row of the result has one owner, which looks through all the picks for its own.

    So sums are made in order, and repeat to the bit, as atomic additions would not. A warp is
    one owner for a run of columns; the first group counts warps.
    """
    picked = picked_axes(stage)
    picks = math.prod(stage.extents[axis] for axis in picked)
    columns = Group(
        tuple(a for a in range(stage.rank) if a not in picked), stage.outputs // picks, WARP
    )
    rows = stage.stores[0].target.buffer.size // columns.size
    warps = target.threads // WARP
    enough = target.processors * target.resident * warps // columns.tasks
    owners = max(1, min(rows, enough, picks // _PICKS_PER_OWNER, _MOST_SCANNED * WARP // picks))
    group = Group((), owners * columns.tasks, min(warps, owners * columns.tasks))
    rounds = -(-group.tasks // (target.processors * target.resident))
    cycles = rounds * MEMORY_LATENCY * (picks / owners + picks / WARP / 4)
    return Nest(stage, (group,), cycles, lanes=WARP)


def _grouped_axes(stage: Stage) -> list[tuple[tuple[int, ...], bool]]:
    """Each group, and whether a tile along it reuses loads. The last runs along the stores."""
    if not stage.factors:
        return [(tuple(range(stage.rank)), False)]
    by_factors: dict[tuple[bool, ...], list[int]] = {}
    for axis in range(stage.rank):
        by_factors.setdefault(tuple(each.varies(axis) for each in stage.factors), []).append(axis)
    stored = next((s.target for s in stage.stores if s.mode is Write.SET), stage.stores[0].target)
    groups = []
    for varying, axes in by_factors.items():
        guide = stage.factors[varying.index(True) if any(varying) else 0]
        axes.sort(key=lambda axis: -abs(guide.strides[axis]))
        groups.append((tuple(axes), sum(varying) == 1))
    return sorted(groups, key=lambda group: -min(abs(stored.strides[axis]) for axis in group[0]))


def _takes_vectors(load: Access, axis: int, width: int, unaligned: Collection[Buffer]) -> bool:
    others = (stride for each, stride in enumerate(load.strides) if each != axis)
    is_plain = (
        not load.via and load.buffer.home is not Home.COUNTER and load.buffer not in unaligned
    )
    return (
        is_plain
        and load.strides[axis] == 1
        and load.dtype.itemsize * width == VECTOR_BYTES
        and not any(step % width for step in (load.offset, *others))
    )


def _reduction_nest(stage: Stage, target: Target, unaligned: Collection[Buffer]) -> Nest:
    assert stage.body is not None
    grouped, loads = _grouped_axes(stage), list(dict.fromkeys(accesses(stage.body)))
    sizes = [math.prod(stage.extents[axis] for axis in axes) for axes, _ in grouped]
    after = [e for e in stage.in_memory if e not in loads and any(e.strides)]

    def step_along(access: Access, axes: tuple[int, ...]) -> int:
        """In bytes, from one position to the next. What an index picks may be anywhere."""
        if any(index.varies(axis) for index, _ in access.via for axis in axes):
            return 1 << 20
        strides = (abs(access.strides[axis]) for axis in reversed(axes))
        return next(filter(None, strides), 0) * access.dtype.itemsize

    def nest(axis: int | None, width: int) -> Nest:
        assert stage.body is not None
        along = () if axis is None else (axis,)
        wide = [e for e in loads if axis is not None and _takes_vectors(e, axis, width, unaligned)]
        vector, extent = width if wide else 1, 1 if axis is None else stage.extents[axis]

        def described(access: Access) -> Load:
            steps = tuple(step_along(access, axes) for axes, _ in grouped)
            nbytes = access.buffer.nbytes
            return Load(
                access.dtype.itemsize, nbytes, steps, step_along(access, along), access in wide
            )

        problem = Problem(
            sizes=tuple(sizes),
            tiled=tuple(is_tiled for _, is_tiled in grouped),
            extent=extent,
            repeats=stage.depth // extent,
            vector=vector,
            itemsize=stage.body.dtype.itemsize,
            loads=tuple(map(described, loads)),
            stores=tuple(map(described, after)),
            term=1 if stage.factors else 1 + 2.5 * arithmetic_cost([stage.body]),
            ending=_SERIAL * arithmetic_cost(store.value for store in stage.stores),
        )
        split = best_split(problem, target)
        axes = (axes for axes, _ in grouped)
        groups = tuple(map(Group, axes, sizes, split.threads, split.tiles))
        return Nest(
            stage,
            groups,
            split.cycles,
            axis,
            split.lanes,
            split.slices,
            vector,
            tuple(wide),
            split.unroll,
        )

    width = VECTOR_BYTES // max([4, *(load.dtype.itemsize for load in loads)])
    choices: list[tuple[int | None, int]] = [
        (axis, each)
        for axis in range(stage.rank, len(stage.extents))
        for each in (1, width)
        if stage.extents[axis] % each == 0
    ]
    return min((nest(*choice) for choice in choices or [(None, 1)]), key=lambda each: each.cycles)
