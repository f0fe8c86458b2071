"""Estimates the time of every way to share a reduction out within a block, and picks the least."""

import itertools
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from dlplugins.backends.cuda.target import (
    EXCHANGE_BYTES,
    MEMORY_LATENCY,
    VECTOR_BYTES,
    WARP,
    Target,
)
from dlplugins.graph.arrays import Array

_LINE, _SECTOR = 128, 32
"""The first cache serves a line in a cycle, and fetches sectors from the second."""
_FETCHED_PER_CYCLE, _FETCHED_IN_VECTORS = 34, 50
_WARPS_PER_CYCLE = 4
_CROWDING = 0.7
_MOST_UNROLLED = 16
_LARGEST_TILE_BYTES = 128


class Load(NamedTuple):
    """An access. Strides are in bytes: for each group of results, and along the shared axis."""

    itemsize: int
    nbytes: int
    strides: tuple[int, ...]
    reduced_stride: int
    is_vector: bool
    vector_group: int | None
    """Along this group, a tile that is wide enough loads it in vectors."""


class Problem(NamedTuple):
    """A reduction, as far as its cost depends on it."""

    sizes: tuple[int, ...]
    tiled: tuple[bool, ...]
    extent: int
    """The length of the reduced axis that threads share."""
    repeats: int
    """The positions along all other reduced axes."""
    vector: int
    itemsize: int
    loads: tuple[Load, ...]
    stores: tuple[Load, ...]
    term: float
    """Instructions to take in one term."""
    ending: float
    """Cycles for one thread to compute the stores."""


class Split(NamedTuple):
    cycles: float
    lanes: int
    slices: int
    threads: list[int]
    tiles: list[int]
    unroll: int


@cache
def _ways(threads: int, tiled: tuple[bool, ...]) -> Array:
    """A row for each of lanes, slices, each group's threads, and each group's tile."""
    bits, count = threads.bit_length(), len(tiled) + 2
    shares = np.indices((bits,) * count).reshape(count, -1)
    shares = 2 ** shares[:, (shares.sum(0) < bits) & (2 ** shares[0] <= WARP)]
    tiles = itertools.product(*[(1, 2, 4, 8) if each else (1,) for each in tiled])
    columns = [np.vstack([shares, *(np.full(shares.shape[1], n) for n in tile)]) for tile in tiles]
    return np.hstack(columns)


def _spread(stride: Array | int, count: Array, unit: int) -> Array:
    """How many units of memory that many positions touch."""
    units: Array = np.clip(count * stride / unit, 1, count)
    return units


@lru_cache(maxsize=4096)
def best_split(problem: Problem, target: Target) -> Split:
    count, vector = len(problem.sizes), problem.vector
    sizes = np.array(problem.sizes, float).reshape(-1, 1)
    ways = _ways(target.threads, problem.tiled)
    lanes, slices, threads, tiles = ways[0], ways[1], ways[2 : 2 + count], ways[2 + count :]
    cells = tiles.prod(0) * problem.itemsize
    useful = (threads * tiles < 2 * sizes).all(0) & (lanes * slices * vector < 2 * problem.extent)
    fitting = (cells <= _LARGEST_TILE_BYTES) & (cells * slices * threads.prod(0) <= EXCHANGE_BYTES)
    ways = ways[:, useful & fitting]
    lanes, slices, threads, tiles = ways[0], ways[1], ways[2 : 2 + count], ways[2 + count :]
    spans, cells = threads * tiles, tiles.prod(0)
    warps = np.ceil(lanes * slices * threads.prod(0) / WARP)
    turns = problem.repeats * np.ceil(problem.extent / (lanes * slices * vector))

    lines, loads, registers, fetched = _traffic(problem, lanes, slices, threads, tiles)
    unroll = np.clip(target.in_flight // np.maximum(registers, 1), 1, _MOST_UNROLLED)
    instructions = cells * vector * problem.term + loads + 6 / unroll
    shuffles = cells * np.log2(lanes) * max(problem.itemsize // 4, 1)
    exchanges = (slices > 1) | (cells > 1)
    stored = np.minimum(spans, sizes).prod(0)
    passes = np.where(exchanges, np.ceil(spans.prod(0) / target.threads), 1)
    run = np.minimum(spans[-1] if count else 1, np.where(exchanges, WARP, WARP // lanes))
    store_lines = sum(_spread(each.strides[-1], run, _SECTOR) / run for each in problem.stores)

    busy = np.maximum(warps * turns * np.maximum(lines, instructions / _WARPS_PER_CYCLE), fetched)
    busy += warps * (2 * shuffles + 3 * cells * exchanges + 8 + 3 * cells)
    busy += stored * store_lines + np.where(exchanges, stored / WARP, warps) * problem.ending / 12
    alone = turns * np.maximum(1.5 * instructions, vector * problem.itemsize)
    waiting = np.ceil(turns / unroll) * MEMORY_LATENCY + 30 * np.log2(lanes) + 100 * exchanges
    waiting += passes * (problem.ending + 10 * slices + MEMORY_LATENCY * (len(problem.stores) > 1))
    tasks = np.ceil(sizes / spans).prod(0)
    each_processor = np.ceil(tasks / target.processors)
    rounds = np.ceil(each_processor / target.resident)
    cycles = np.maximum(each_processor * busy, rounds * alone) + rounds * waiting
    if target.processors > 1:  # Its blocks take room from whatever runs beside it.
        cycles += _CROWDING * tasks / (target.processors * target.resident) * (busy + waiting)

    best = int(cycles.argmin())
    lanes, slices, *rest = ways[:, best].tolist()
    return Split(float(cycles[best]), lanes, slices, rest[:count], rest[count:], int(unroll[best]))


def _traffic(
    problem: Problem, lanes: Array, slices: Array, threads: Array, tiles: Array
) -> tuple[Array, Array, Array, Array]:
    """At each turn, a warp's cache lines, loads and registers. Then a task's cycles of fetching."""
    room, in_warp = WARP // lanes, []
    for each in threads[::-1]:
        in_warp.append(np.minimum(each, room))
        room = room // in_warp[-1]
    sharing = lanes * np.minimum(slices, room)
    lines, loads, registers, fetched = np.zeros((4, len(lanes)))
    for load in problem.loads:
        varying = [at for at, stride in enumerate(load.strides) if stride]
        distinct = tiles[varying].prod(0)
        values = distinct * (problem.vector if load.reduced_stride else 1)
        each = _spread(load.reduced_stride * problem.vector, sharing, _LINE)
        width = np.full(len(lanes), problem.vector if load.is_vector else 1)
        if load.vector_group is not None:
            whole = VECTOR_BYTES // load.itemsize
            width = np.where(tiles[load.vector_group] >= whole, whole, 1)
        for at in varying:
            stride = load.strides[at] * (width if at == load.vector_group else 1)
            each = each * _spread(stride, in_warp[-1 - at], _LINE)
        lines += values / width * np.maximum(each, np.minimum(width, 2))
        loads += values / width
        registers += values
        # The rest of a sector is wasted, unless the task comes to it along some axis.
        used = np.full(len(lanes), _SECTOR if 0 < load.reduced_stride < _SECTOR else load.itemsize)
        rows = np.ones(len(lanes))
        for at in varying:
            span = np.minimum(threads[at] * tiles[at], problem.sizes[at])
            rows = rows * span
            if load.strides[at] == load.itemsize:
                used = np.maximum(used, np.minimum(span * load.itemsize, _SECTOR))
        depth = problem.repeats * problem.extent
        nbytes = np.minimum(rows * depth * load.itemsize * _SECTOR / used, load.nbytes)
        fetched += nbytes / np.where(width > 1, _FETCHED_IN_VECTORS, _FETCHED_PER_CYCLE)
    return lines, loads, registers, fetched
