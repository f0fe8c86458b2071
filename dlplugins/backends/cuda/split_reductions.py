"""Splits long reductions and scatters into pieces, so that those with few results fill the GPU."""

import math

from dlplugins.backends.cuda.mapping import scatter_groups
from dlplugins.backends.cuda.target import Target
from dlplugins.compiler.loop_ir import (
    Access,
    Accumulator,
    Apply,
    Buffer,
    Stage,
    Store,
    Write,
    literal,
)
from dlplugins.compiler.loop_transforms import canonical, even_size, split_reduction

_LONGEST_UNSPLIT = 2048
_SHORTEST_PIECE = 512
_MOST_PARTIALS = 1 << 25
_PARTIALS_PER_PICK = 8192
"""Clearing and adding up this many takes about as long as looking through one pick."""


def shortened(stage: Stage, target: Target) -> list[Stage]:
    is_sum = stage.stores[0].mode is Write.ADD
    return _short_scatters(stage, target) if is_sum else _short_reductions(stage, target)


def _short_reductions(stage: Stage, target: Target) -> list[Stage]:
    if stage.depth <= _LONGEST_UNSPLIT:
        return [stage]
    blocks = math.ceil(stage.outputs / (1024 if stage.factors else 32))
    count = min(target.processors * target.resident // blocks, stage.depth // _SHORTEST_PIECE)
    if count < 2:
        return [stage]
    extent = stage.extents[stage.rank]
    size = math.ceil(extent / count)
    size = even_size(extent, size) if size < 64 else -(-size // 64) * 64
    *pieces, joining = split_reduction(stage, size)
    if extent < count:  # The next reduced axis may give the rest.
        pieces = [each for piece in pieces for each in _short_reductions(piece, target)]
    return [*pieces, canonical(joining)]


def _short_scatters(stage: Stage, target: Target) -> list[Stage]:
    """Each piece of the picks adds to a copy of the result, and then the copies are added up."""
    into, picks = stage.stores[0].target, scatter_groups(stage)[1]
    if picks.size <= _LONGEST_UNSPLIT:
        return [stage]
    axis, size, dtype = max(picks.axes, key=stage.extents.__getitem__), into.buffer.size, into.dtype
    count = min(target.processors, picks.size // _SHORTEST_PIECE, stage.extents[axis])
    count = min(count, _MOST_PARTIALS // size, math.isqrt(picks.size * _PARTIALS_PER_PICK // size))
    if count < 2 or not any(index.varies(axis) for index, _ in into.indices):
        return [stage]
    pieces = stage.cut(axis, math.ceil(stage.extents[axis] / count))
    count = sum(piece.extents[axis] for piece in pieces)
    copies, whole = Buffer(count * size, dtype), Access(into.buffer, 0, (1, 0))
    stages, done = [Stage((copies.size,), (Store(Access(copies, 0, (1,)), literal(0, dtype)),))], 0
    for piece in pieces:
        ((into, value, mode),) = piece.stores
        strides = (*into.strides[:axis], size, *into.strides[axis + 1 :])
        into = Access(copies, into.offset + done * size, strides, into.indices)
        stages.append(piece.with_stores([Store(into, value, mode)]))
        done += piece.extents[axis]
    total = Store(whole, Apply("add", (whole, Accumulator(dtype)), dtype))
    stages.append(Stage((size, count), (total,), 1, "add", Access(copies, 0, (1, size))))
    return list(map(canonical, stages))
