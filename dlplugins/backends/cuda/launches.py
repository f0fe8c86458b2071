"""Scheduled work for a GPU: launches, whose parts run side by side in blocks of their own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from dlplugins.backends.cuda.mapping import Nest
from dlplugins.compiler.loop_ir import Buffer, Loop, MemorySpace, all_steps


class Round(NamedTuple):
    """Nests, and loops over rounds, that a block runs with no barrier between them."""

    members: list[Any]

    def buffers(self) -> list[Buffer]:
        return [
            buffer
            for step in within(self.members)
            for buffer in (step.stage if isinstance(step, Nest) else step).buffers()
        ]


def within(members: Sequence[Any]) -> Iterator[Any]:
    """Every nest and loop, at any depth."""
    for step in all_steps(members):
        yield from within(step.members) if isinstance(step, Round) else [step]


class Blocks(NamedTuple):
    """A block for each turn of a loop over rounds."""

    loop: Loop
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
    parts: list[Nest | Blocks]
    guards: tuple[Buffer, ...]
    """It does nothing unless all of these booleans are true."""

    @property
    def blocks(self) -> int:
        return sum(part.tasks for part in self.parts)

    @cached_property
    def steps(self) -> list[Any]:
        return list(within([p.loop if isinstance(p, Blocks) else p for p in self.parts]))

    @cached_property
    def exchange_bytes(self) -> int:
        most = max(step.exchange_bytes for step in self.steps if isinstance(step, Nest))
        return -(-most // 16) * 16

    @property
    def shared_bytes(self) -> int:
        kept = (p.scratch_bytes for p in self.parts if isinstance(p, Blocks) and not p.spill)
        return self.exchange_bytes + max(kept, default=0)

    @cached_property
    def parameters(self) -> list[Buffer]:
        """The buffers whose addresses its kernel takes."""
        own = {piece.buffer for s in self.steps if isinstance(s, Loop) for piece in s.slices}
        used = Round([p.loop if isinstance(p, Blocks) else p for p in self.parts]).buffers()
        spills = [p.spill for p in self.parts if isinstance(p, Blocks) and p.spill]
        return [
            buffer
            for buffer in dict.fromkeys([*self.guards, *used, *spills])
            if buffer not in own and buffer.home not in (MemorySpace.SCRATCH, MemorySpace.COUNTER)
        ]

    def buffers(self) -> list[Buffer]:
        return self.parameters
