"""Makes and uses up a huge product a chunk of rows at a time, so that it never exists whole.

The logits of a large vocabulary are the usual one. Their loss and its delta go row by row, and the
delta of the weight is summed over the chunks. It comes before fusion, when a stage has one store.
"""

from collections import defaultdict
from collections.abc import Sequence

from dlplugins.compiler import loop_ir as ir
from dlplugins.compiler.dependences import Unit, user_counts
from dlplugins.compiler.loop_transforms import canonical, even_size
from dlplugins.graph.sizes import ceil_div, divides, hint

_LARGEST_WHOLE_BYTES = 128 << 20
_CHUNK_BYTES = 104 << 20
"""A chunk reads the whole weight, and so should have some hundreds of rows."""


def _is_huge(buffer: ir.Buffer) -> bool:
    return buffer.space is ir.MemorySpace.ARENA and hint(buffer.nbytes) > _LARGEST_WHOLE_BYTES


def chunk(statements: list[ir.Statement]) -> list[ir.Statement]:
    for seed in [each for each in statements if isinstance(each, ir.Stage) and each.factors]:
        if _is_huge(seed.result.buffer) and any(each is seed for each in statements):
            statements = _around(seed.result.buffer, statements) or statements
    return statements


def _around(huge: ir.Buffer, statements: list[ir.Statement]) -> list[ir.Statement] | None:
    units = list(map(Unit, statements))
    members, following = _members(huge, units)
    stages = [canonical(x.statement) for x in members if isinstance(x.statement, ir.Stage)]
    inside = units[units.index(members[0]) : units.index(members[-1])]
    # Nothing may move past a barrier, or past Python.
    if len(stages) < len(members) or any(isinstance(x.statement, ir.CustomCall) for x in inside):
        return None
    if (axes := _row_axes(stages, huge)) is None:
        return None
    rows = min((stage.extents[axis] for stage, axis in axes), key=hint)
    if not all(divides(rows, stage.extents[axis]) for stage, axis in axes):
        return None
    own, everywhere = user_counts(stages), user_counts(statements)
    made = (x.result.buffer for x, axis in axes if axis < x.rank)
    private = {x for x in made if x.space is ir.MemorySpace.ARENA and own[x] == everywhere[x]}
    size = even_size(rows, hint(rows) * _CHUNK_BYTES // hint(huge.nbytes))
    count, rest = divmod(rows, size)
    loops = [(0, count, size), (count, ceil_div(rest, size), rest)]
    clearing = [
        ir.Stage((to.size,), (ir.Store(ir.Access(to, 0, (1,)), ir.literal(0, to.dtype)),))
        for to in (stage.result.buffer for stage, axis in axes if axis >= stage.rank)
    ]
    chunks = [_loop(axes, private, rows, size, *each) for each in loops if each[1]]
    others = [unit for unit in units if unit not in members]
    later = {*following, *units[units.index(members[-1]) :]}
    before, after = (
        [x.statement for x in others if (x in later) is side] for side in (False, True)
    )
    return [*before, *clearing, *chunks, *after]


def _members(huge: ir.Buffer, units: Sequence[Unit]) -> tuple[list[Unit], set[Unit]]:
    """What uses it, or a huge buffer made from it, or lies between those; and all that follows."""
    watched, written = {huge}, set[ir.Buffer]()
    users, following = set[Unit](), list[Unit]()
    for unit in units:
        if not watched.isdisjoint(unit.touched):
            users.add(unit)
            is_summed = any(stage.reduced for stage in unit.stages)
            watched.update(() if is_summed else filter(_is_huge, unit.written))
        if unit in users or not written.isdisjoint(unit.touched):
            following.append(unit)
            written |= unit.written
    members, needed = list[Unit](), set[ir.Buffer]()
    for unit in reversed(following):
        if unit in users or not needed.isdisjoint(unit.written):
            members.append(unit)
            needed |= unit.touched
    return members[::-1], set(following)


def _outermost(stage: ir.Stage, access: ir.Access) -> int | None:
    """The axis that walks through the whole of a buffer, if any."""
    pairs = enumerate(zip(access.strides, stage.extents, strict=True))
    found = (axis for axis, (stride, n) in pairs if n != 1 and stride * n == access.buffer.size)
    return None if access.indices else next(found, None)


def _row_axes(stages: Sequence[ir.Stage], huge: ir.Buffer) -> list[tuple[ir.Stage, int]] | None:
    """Each stage and its axis of rows, if no row of any needs another's."""
    by_rows, summed, found = {huge}, set[ir.Buffer](), []
    for stage in stages:
        axes = {_outermost(stage, x) for x in stage.in_memory if x.buffer in by_rows}
        axis = axes.pop() if len(axes) == 1 else None
        if axis is None or stage.scatters or not summed.isdisjoint(stage.buffers()):
            return None
        for target, _, mode in stage.stores:
            is_total = stage.combine == "add" and stage.outputs == target.buffer.size
            if axis >= stage.rank and is_total:
                summed.add(target.buffer)
            elif _outermost(stage, target) == axis:
                by_rows.add(target.buffer)
            elif mode is not ir.Write.FLAG:
                return None
        found.append((stage, axis))
    return found


def _loop(
    axes: Sequence[tuple[ir.Stage, int]],
    private: set[ir.Buffer],
    rows: int,
    size: int,
    first: int,
    count: int,
    taken: int,
) -> ir.Statement:
    """`count` chunks from the `first`, which lie `size` rows apart and each have `taken`."""
    loop: ir.Loop[ir.Statement] = ir.Loop(count)
    parts: dict[ir.Buffer, dict[int, ir.Buffer]] = defaultdict(dict)

    def part(buffer: ir.Buffer, row: int) -> ir.Buffer:
        if row not in parts[buffer] and buffer in private:
            parts[buffer][row] = ir.Buffer(row * taken, buffer.dtype)
        elif row not in parts[buffer]:
            space = buffer.space if buffer is ir.COUNTER else ir.MemorySpace.SLICE
            own = parts[buffer][row] = ir.Buffer(row * taken, buffer.dtype, space)
            loop.slices.append(ir.Slice(own, buffer, row * size, first, 1, first + count))
        return parts[buffer][row]

    def piece(stage: ir.Stage, axis: int) -> ir.Stage:
        each = stage.extents[axis] // rows

        def moved(x: ir.Access) -> ir.Access:
            return (
                x._replace(buffer=part(x.buffer, x.strides[axis] * each)) if x.strides[axis] else x
            )

        stage = ir.Rewriter(moved).stage(stage).split(axis, 1, each * taken)
        if axis >= stage.rank:
            ((total, value, _),) = stage.stores
            return stage.with_stores(
                [ir.Store(total, ir.Apply("add", (total, value), total.dtype))]
            )
        return stage

    loop.body = [canonical(piece(*pair)) for pair in axes]
    return loop
