"""Scheduled work for a GPU: launches, whose parts run side by side in blocks of their own."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from toolz import unique

from dlplugins.backends.cuda.mapping import Nest
from dlplugins.backends.cuda.products import Gemm
from dlplugins.compiler.loop_ir import Buffer, Callback, Loop, MemorySpace

# The booleans of the branches that some work is in.
Guards = tuple[Buffer, ...]


class Round(NamedTuple):
    """Nests, and loops over rounds, that a block runs with no barrier between them."""

    members: list["Member"]

    def buffers(self) -> list[Buffer]:
        return _buffers(within(self.members))


Member = Nest | Loop[Round]


def within(members: Iterable[Member]) -> Iterator[Member]:
    """Every nest and loop, at any depth."""
    for member in members:
        yield member
        for each in member.body if isinstance(member, Loop) else ():
            yield from within(each.members)


def _buffers(members: Iterable[Member]) -> list[Buffer]:
    return [b for one in members for b in (one.stage if isinstance(one, Nest) else one).buffers()]


class Blocks(NamedTuple):
    """A block for each turn of a loop over rounds."""

    loop: Loop[Round]
    scratch: dict[Buffer, int]
    """Where a block keeps what only it uses."""
    scratch_bytes: int
    spill: Buffer | None
    """It holds every block's scratch, if shared memory cannot."""

    @property
    def tasks(self) -> int:
        return self.loop.length


@dataclass(eq=False)
class Launch:
    """One launch of a kernel."""

    parts: list[Nest | Blocks]
    guards: Guards
    """It does nothing unless all of these booleans are true."""

    @property
    def blocks(self) -> int:
        return sum(part.tasks for part in self.parts)

    @cached_property
    def members(self) -> list[Member]:
        return list(within([p.loop if isinstance(p, Blocks) else p for p in self.parts]))

    @cached_property
    def exchange_bytes(self) -> int:
        most = max(each.exchange_bytes for each in self.members if isinstance(each, Nest))
        return -(-most // 16) * 16

    @property
    def shared_bytes(self) -> int:
        kept = (p.scratch_bytes for p in self.parts if isinstance(p, Blocks) and not p.spill)
        return self.exchange_bytes + max(kept, default=0)

    @cached_property
    def parameters(self) -> list[Buffer]:
        """The buffers whose addresses its kernel takes."""
        own = {piece.buffer for s in self.members if isinstance(s, Loop) for piece in s.slices}
        spills = [p.spill for p in self.parts if isinstance(p, Blocks) and p.spill]
        inner = (MemorySpace.SCRATCH, MemorySpace.COUNTER)
        needed = unique([*self.guards, *_buffers(self.members), *spills])
        return [buffer for buffer in needed if buffer not in own and buffer.space not in inner]

    def buffers(self) -> list[Buffer]:
        return self.parameters


Scheduled = Launch | Gemm | Callback | Loop["Scheduled"]
