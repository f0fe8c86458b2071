"""Sets apart the work that depends on weights alone, to be done again only when they change."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from dlplugins.compiler import loop_ir as ir
from dlplugins.compiler.dependences import Unit
from dlplugins.graph.sizes import varies
from dlplugins.graph.spec import BOOL, INT64

STAMP_AT = 16
"""The byte after the status at which an arena keeps the version that it was prepared for."""


class Split(NamedTuple):
    preparation: list[ir.Statement]
    rest: list[ir.Statement]
    steady: set[ir.Buffer]
    """The weights, and what is prepared from them."""


def is_fixed(stage: ir.Stage) -> bool:
    """Whether it does the same whatever the sizes."""
    values = [*stage.values, *filter(None, [stage.body])]
    parts = (part for value in values for part in ir.subexpressions(value))
    numbers = (n for x in stage.pointers for n in (x.offset, x.buffer.size, *x.strides))
    return not (varies(*stage.extents, *numbers) or ir.SizeValue in map(type, parts))


def _can_prepare(unit: Unit) -> bool:
    # A single number is kept on the stack, and so does not outlast a run.
    is_kept = all(x.space is ir.MemorySpace.ARENA and x.size != 1 for x in unit.written)
    is_checked = any(stage.targets(ir.Write.FLAG) for stage in unit.stages)
    is_plain = unit.is_divisible and not unit.slices and all(map(is_fixed, unit.stages))
    return is_kept and is_plain and not is_checked


def split(statements: Sequence[ir.Statement], weights: Collection[ir.Buffer]) -> Split:
    units = list(map(Unit, statements))
    candidates = list(filter(_can_prepare, units))
    while True:
        changing = set().union(*(unit.written for unit in set(units).difference(candidates)))
        steady, chosen = set(weights), []
        for unit in candidates:
            read = {
                x for x in unit.touched - unit.written if x.data is None and x is not ir.COUNTER
            }
            has_weights = not steady.isdisjoint(unit.touched)
            if has_weights and read <= steady and changing.isdisjoint(unit.touched):
                chosen.append(unit)
                steady |= unit.written
        if len(chosen) == len(candidates):
            rest = [unit.statement for unit in units if unit not in set(chosen)]
            return Split([unit.statement for unit in chosen], rest, steady)
        candidates = chosen


def staleness(version: ir.Buffer) -> tuple[ir.Stage, ir.Buffer]:
    """A stage that stamps the arena with a version, and the boolean of whether it had another."""
    stamp, given = ir.Access(ir.STATUS, STAMP_AT // INT64.itemsize, ()), ir.Access(version, 0, ())
    is_stale = ir.Buffer(1, BOOL)
    comparison = ir.Store(ir.Access(is_stale, 0, ()), ir.Apply("not_equal", (stamp, given), BOOL))
    return ir.Stage((), (comparison, ir.Store(stamp, given))), is_stale
