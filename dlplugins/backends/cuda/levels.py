"""Level scheduling: no statement of a level needs another, so one barrier serves them all."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from toolz import groupby

from dlplugins.compiler.dependences import Unit, span_within
from dlplugins.compiler.loop_ir import (
    Barrier,
    Buffer,
    Callback,
    MemorySpace,
    Stage,
    Statement,
    walk,
)

# A chain runs in one block. These bound its longest path and all of its work, in cycles.
_LONGEST_CHAIN, _HEAVIEST_CHAIN = 20_000, 60_000
# Large statements gain nothing by starting early, and their results would all be alive at once.
_SLIGHT, _MOST_LEVEL_BYTES = 1 << 18, 64 << 20


@dataclass(eq=False)
class _Chain:
    """Statements of one level that do need one another, but are so small that one block runs all."""

    level: int
    units: list[Unit] = field(default_factory=list)
    cycles: float = 0


def levels(
    statements: Sequence[Statement], if_small: Callable[[Statement], float | None] = lambda _: None
) -> list[list[list[Statement]]]:
    """For each level its chains of statements. `if_small` gives the cycles of a small statement."""
    units = [Unit(statement) for statement in statements]
    chain_of: dict[Unit, _Chain] = {}
    ends: dict[Unit, float] = {}  # For each small statement, when its chain has done it.
    first = count = 0
    held: Counter[int] = Counter()  # The bytes of the large temporaries that each level begins.
    begun: set[Buffer] = set()
    for unit, needs in zip(units, _needs(units), strict=True):
        latest = max((chain_of[each].level for each in needs), default=-1)
        chain = _Chain(max(latest + 1, first))
        nbytes = sum(b.nbytes for b in unit.written - begun if b.space is MemorySpace.ARENA)
        if any(isinstance(each, Callback | Barrier) for each in walk([unit.statement])):
            # Python sees its calls in order, and none that follows a failed check.
            chain.level, first = count, count + 1
        elif (cycles := if_small(unit.statement)) is not None:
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
            while chain.level < count and held[chain.level] + nbytes > _MOST_LEVEL_BYTES:
                chain.level += 1
            held[chain.level] += nbytes
        begun |= unit.written
        chain.units.append(unit)
        chain_of.update(dict.fromkeys(chain.units, chain))
        count = max(count, chain.level + 1)
    chains: dict[_Chain, list[Unit]] = groupby(chain_of.__getitem__, units)
    by_level: dict[int, list[_Chain]] = groupby(lambda chain: chain.level, chains)
    return [[[u.statement for u in chains[c]] for c in by_level.get(at, [])] for at in range(count)]


def _needs(units: Sequence[Unit]) -> Iterator[list[Unit]]:
    """For each unit, the earlier ones that must end before it starts."""
    users: dict[Buffer, list[Unit]] = defaultdict(list)
    writers: dict[Buffer, list[Unit]] = defaultdict(list)
    for unit in units:
        yield [
            earlier
            for buffer in unit.touched
            for earlier in (users if buffer in unit.written else writers)[buffer]
            if not _write_apart(earlier.statement, unit.statement, buffer)
        ]
        for buffer in unit.touched:
            users[buffer].append(unit)
        for buffer in unit.written:
            writers[buffer].append(unit)


def _write_apart(first: Statement, second: Statement, buffer: Buffer) -> bool:
    """Whether both only write to it, in different parts, as the margins and middle of a pad do."""
    if not (isinstance(first, Stage) and isinstance(second, Stage)):
        return False
    if any(s.scatters or any(e.buffer is buffer for e in s.loads) for s in (first, second)):
        return False
    ours, theirs = ([e for e in s.in_memory if e.buffer is buffer] for s in (first, second))
    if len(ours) != 1 or len(theirs) != 1:
        return False
    for period in {buffer.size, *map(abs, ours[0].strides + theirs[0].strides)} - {0}:
        a = span_within(first.extents, ours[0], period)
        b = span_within(second.extents, theirs[0], period)
        fit = min(a.start, b.start) >= 0 and max(a.stop, b.stop) <= period
        if fit and (a.stop <= b.start or b.stop <= a.start):
            return True
    return False
