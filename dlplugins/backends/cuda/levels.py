"""Sorts steps into levels, within which none needs another, so that one barrier serves them all."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from dlplugins.compiler.dependences import Unit, span_within
from dlplugins.compiler.loop_ir import Buffer, Callback, MemorySpace, Stage, all_steps

# A chain runs in one block. These bound its longest path and all of its work, in cycles.
_LONGEST_CHAIN, _HEAVIEST_CHAIN = 20_000, 60_000
# Large steps gain nothing by starting early, and their results would all be alive at once.
_SLIGHT, _MOST_WAVE_BYTES = 1 << 18, 64 << 20


@dataclass(eq=False)
class _Chain:
    """Steps of one level that do need one another, but are so small that one block runs them all."""

    level: int
    units: list[Unit] = field(default_factory=list)
    cycles: float = 0


def levels(
    steps: Sequence[Any], if_small: Callable[[Any], float | None] = lambda step: None
) -> list[list[list[Any]]]:
    """For each level its chains, and for each chain its steps. `if_small` gives a step's cycles."""
    units = [Unit(step) for step in steps]
    chain_of: dict[Unit, _Chain] = {}
    ends: dict[Unit, float] = {}  # For each small step, when its chain has done it.
    first = count = 0
    held: Counter[int] = Counter()  # The bytes of the large temporaries that each level begins.
    begun: set[Buffer] = set()
    for unit, needs in zip(units, _needs(units), strict=True):
        latest = max((chain_of[each].level for each in needs), default=-1)
        chain = _Chain(max(latest + 1, first))
        nbytes = sum(each.nbytes for each in unit.written - begun if each.home is MemorySpace.ARENA)
        if any(isinstance(each, Callback) for each in all_steps([unit.step])):
            # Python sees its calls in order, and none that follows a failed check.
            chain.level, first = count, count + 1
        elif (cycles := if_small(unit.step)) is not None:
            ends[unit] = chain.cycles = cycles
            last = [each for each in needs if chain_of[each].level == latest]
            if latest >= first and all(each in ends for each in last):
                joined = {chain_of[each] for each in last}
                end = max(ends[each] for each in last) + cycles
                total = sum(each.cycles for each in joined) + cycles
                if end <= _LONGEST_CHAIN and total <= _HEAVIEST_CHAIN:
                    chain = _Chain(latest, [u for each in joined for u in each.units], total)
                    ends[unit] = end
        elif nbytes > _SLIGHT:
            while chain.level < count and held[chain.level] + nbytes > _MOST_WAVE_BYTES:
                chain.level += 1
            held[chain.level] += nbytes
        begun |= unit.written
        chain.units.append(unit)
        chain_of.update(dict.fromkeys(chain.units, chain))
        count = max(count, chain.level + 1)
    found: list[dict[_Chain, list[Any]]] = [defaultdict(list) for _ in range(count)]
    for unit in units:
        found[chain_of[unit].level][chain_of[unit]].append(unit.step)
    return [list(level.values()) for level in found]


def _needs(units: Sequence[Unit]) -> Iterator[list[Unit]]:
    """For each unit, the earlier ones that must end before it starts."""
    users: dict[Buffer, list[Unit]] = defaultdict(list)
    writers: dict[Buffer, list[Unit]] = defaultdict(list)
    for unit in units:
        yield [
            earlier
            for buffer in unit.touched
            for earlier in (users if buffer in unit.written else writers)[buffer]
            if not _write_apart(earlier.step, unit.step, buffer)
        ]
        for buffer in unit.touched:
            users[buffer].append(unit)
        for buffer in unit.written:
            writers[buffer].append(unit)


def _write_apart(first: Any, second: Any, buffer: Buffer) -> bool:
    """Whether both only write to it, in different parts, as the margins and middle of a pad do."""
    for step in (first, second):
        if (
            not isinstance(step, Stage)
            or step.scatters
            or any(e.buffer is buffer for e in step.loads)
        ):
            return False
    ours, theirs = ([e for e in step.in_memory if e.buffer is buffer] for step in (first, second))
    if len(ours) != 1 or len(theirs) != 1:
        return False
    for period in {buffer.size, *map(abs, ours[0].strides + theirs[0].strides)} - {0}:
        a, b = (
            span_within(first.extents, ours[0], period),
            span_within(second.extents, theirs[0], period),
        )
        fit = min(a.start, b.start) >= 0 and max(a.stop, b.stop) <= period
        if fit and (a.stop <= b.start or b.stop <= a.start):
            return True
    return False
