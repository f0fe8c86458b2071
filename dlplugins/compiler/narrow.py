"""Float32 values that lie in memory in fewer bits.

Such a value is one of these functions of loads, which costs little more than a load:

    widen(entry)                          the entry, of any narrow type
    rounded(entry)                        a float32 entry, to the nearest bfloat16
    scaled(entry, *scales)                an int8 entry, times the scales
    shifted(scaled, offset, offset)       that, plus the product of the offsets
"""

from typing import NamedTuple

import numpy as np

from dlplugins.compiler.dependences import span_within
from dlplugins.compiler.lazy import footprint
from dlplugins.compiler.loop_ir import BFLOAT16, Access, Apply, Buffer, Expr, MemorySpace, Stage
from dlplugins.graph.sizes import divides, hint, never_above, varies
from dlplugins.graph.spec import FLOAT32, DType, Shape

INT8: DType = np.dtype(np.int8)
FLOAT16: DType = np.dtype(np.float16)
WORD_BYTES = 4
"""A dot instruction takes this much of each factor's depth in every lane."""
_SHORTEST_ODD_DEPTH = 16
_LONGEST_INT8_RUN = 64
"""The terms that share a scale are unrolled."""


class NarrowTypes(NamedTuple):
    """What a backend can do with them."""

    converts: bool = False
    """Whether it converts them as it loads and stores."""
    multiplied: frozenset[DType] = frozenset()
    """Those for which it has a dot instruction."""


NO_NARROW_TYPES = NarrowTypes()


def widened(entry: Expr) -> Apply:
    return Apply("widen", (entry,), FLOAT32)


def decoded_by(expr: Expr, *functions: str) -> tuple[Expr, ...]:
    """The operands, if it is one of those functions."""
    return expr.operands if isinstance(expr, Apply) and expr.function in functions else ()


def overlaps(load: Access, extents: Shape) -> bool:
    """Whether it visits elements several times over, as a convolution's windows do."""
    return hint(footprint(load, extents)) > hint(load.buffer.size)


def as_words(load: Access, axis: int) -> Access | None:
    """Each word of neighbours along an axis, if they lie together in memory."""
    count = WORD_BYTES // load.dtype.itemsize
    others = (*load.strides[:axis], *load.strides[axis + 1 :], load.offset)
    if load.strides[axis] != 1 or not all(divides(count, each) for each in others):
        return None
    whole = load.buffer
    view = Buffer(whole.size // count, np.dtype(np.uint32), whole.space, base=whole)
    strides = (1 if at == axis else n // count for at, n in enumerate(load.strides))
    return Access(view, load.offset // count, tuple(strides))


def walks_whole(load: Access, axis: int, extents: Shape) -> bool:
    """Whether an axis takes a buffer in equal parts, and no other leaves one: an image's batch."""
    part = load.strides[axis]
    if load.buffer.space is MemorySpace.SLICE:  # It may end before its size says.
        return False
    if varies(*extents, *load.strides) or part * extents[axis] != load.buffer.size:
        return False
    reached = span_within((*extents[:axis], 1, *extents[axis + 1 :]), load, load.buffer.size)
    return never_above(0, reached.start) and never_above(reached.stop, part)


def dot_axis(stage: Stage, multiplied: frozenset[DType]) -> int | None:
    """The reduced axis that a dot instruction should take its words from, if one can serve."""
    factors = stage.factors
    if not factors or factors[0].dtype != factors[1].dtype or factors[0].dtype not in multiplied:
        return None
    dtype, rows = factors[0].dtype, range(stage.rank)
    if not any(factors[0].varies(axis) != factors[1].varies(axis) for axis in rows):
        return None  # No value is used twice, so none repays a copy.
    windows = [each for each in factors if overlaps(each, stage.extents)]
    assert isinstance(stage.body, Apply)
    scales = [each for x in stage.body.operands for each in decoded_by(x, "scaled")[1:]]

    def serves(axis: int) -> bool:
        extent = stage.extents[axis]
        if dtype == BFLOAT16:
            fits = divides(2, extent) or (
                stage.reduced == 1 and hint(extent) >= _SHORTEST_ODD_DEPTH
            )
        else:
            fits = divides(4, extent) and never_above(extent, _LONGEST_INT8_RUN) and len(scales) < 2
        return (
            fits
            and not any(x.varies(axis) for x in (*scales, *stage.limits) if isinstance(x, Access))
            and all(as_words(x, axis) or walks_whole(x, axis, stage.extents) for x in windows)
        )

    def merit(axis: int) -> tuple[int, int]:
        return sum(bool(as_words(each, axis)) for each in factors), axis

    return max(filter(serves, stage.reduced_axes), key=merit, default=None)
