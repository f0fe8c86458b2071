"""How a run's arguments reach the GPU, and how its results come back.

A graph's addresses are fixed. So small arguments are fetched by its first kernel, from wherever a
table in the host's memory points, and small results are stored straight into the host's memory.
"""

from typing import NamedTuple

from dlplugins.compiler.dependences import user_counts
from dlplugins.compiler.loop_ir import (
    Access,
    Buffer,
    Loop,
    MemorySpace,
    Slice,
    Stage,
    Statement,
    Store,
)
from dlplugins.graph.spec import INT64

_LARGEST_FETCHED = 2 << 20
_LARGEST_POSTED = 64 << 10
_FETCHED_BY_A_BLOCK = 1024  # In elements.

Numbered = dict[int, Buffer]


class Transfers(NamedTuple):
    """Arguments and results are known by their positions. What is not listed is empty or unused."""

    table: Buffer
    """For each fetched argument, its address over the size of an element."""
    fetched: Numbered
    origins: list[Buffer]
    """These start at address 0, so that an entry of the table is an index into one."""
    uploaded: Numbered
    posted: Numbered
    downloaded: Numbered
    fetches: list[Statement]


def transfers_for(
    statements: list[Statement], arguments: list[Buffer], results: list[Buffer]
) -> Transfers:
    used = set(user_counts(statements))
    for buffer in (*arguments, *results):
        if not buffer.size:  # There is nothing to move, but a statement may still ask where it is.
            buffer.space = MemorySpace.ARENA
    fetched, uploaded = _by_size(arguments, used, _LARGEST_FETCHED)
    posted, downloaded = _by_size(results, used, _LARGEST_POSTED)
    table = Buffer(len(fetched), INT64, MemorySpace.ARGUMENT)
    origins = [Buffer(each.size, each.dtype, MemorySpace.ARGUMENT) for each in fetched.values()]
    fetches = []
    for slot, (origin, buffer) in enumerate(zip(origins, fetched.values(), strict=True)):
        buffer.space = MemorySpace.ARENA
        fetches += _fetch(Access(table, slot, ()), origin, buffer)
    return Transfers(table, fetched, origins, uploaded, posted, downloaded, fetches)


def _by_size(buffers: list[Buffer], used: set[Buffer], limit: int) -> tuple[Numbered, Numbered]:
    needed = {at: buffer for at, buffer in enumerate(buffers) if buffer in used and buffer.size}
    small = {at: buffer for at, buffer in needed.items() if buffer.nbytes <= limit}
    return small, {at: buffer for at, buffer in needed.items() if at not in small}


def _fetch(entry: Access, origin: Buffer, target: Buffer) -> list[Statement]:
    """The host's memory is far, so one thread of each block reads the table for the rest."""

    def stages(source: Buffer, copy: Buffer, size: int, space: MemorySpace) -> list[Statement]:
        held = Buffer(1, INT64, space)
        value = Access(source, 0, (1,), ((Access(held, 0, (0,)), 1),))
        reading = Stage((), (Store(Access(held, 0, ()), entry),))
        return [reading, Stage((size,), (Store(Access(copy, 0, (1,)), value),))]

    blocks = -(-target.size // _FETCHED_BY_A_BLOCK)
    if blocks == 1:
        return stages(origin, target, target.size, MemorySpace.ARENA)
    source, copy = (Buffer(each.size, each.dtype, MemorySpace.SLICE) for each in (origin, target))
    # Blocks are of one size, so unless they divide the whole, each copies a little of the next too.
    stride, extra = divmod(target.size, blocks)
    slices = [Slice(*pair, stride, 0, 1, blocks) for pair in ((source, origin), (copy, target))]
    body = stages(source, copy, stride + extra, MemorySpace.SCRATCH)
    return [Loop(blocks, slices, body, parallel=True)]
