"""Finds the products that are large enough for cuBLAS, and puts them in its terms."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from dlplugins.backends.cuda.target import Target
from dlplugins.compiler.lazy import footprint
from dlplugins.compiler.loop_ir import (
    Access,
    Accumulator,
    Buffer,
    CustomCall,
    Stage,
    Statement,
    Store,
    dense_strides,
)
from dlplugins.compiler.loop_transforms import canonical, stores_from
from dlplugins.graph.spec import DType

_LARGEST_INT = 2**31 - 1
_MOST_PACKED_BYTES = 512 << 20
_TILE = 64
# What one processor does in a cycle: multiply-adds in cuBLAS and in our kernels, and bytes copied.
_LIBRARY_RATE, _OWN_RATE, _COPY_RATE = 88, 34, 4


class Matrix(NamedTuple):
    """A matrix as cuBLAS has it: by columns, which lie `lead` elements apart."""

    buffer: Buffer
    offset: int
    is_transposed: bool
    lead: int
    batch_stride: int


@dataclass(frozen=True)
class Gemm(CustomCall):
    """A call of cuBLAS: `out = left @ right`, `batch` times."""

    left: Matrix
    right: Matrix
    out: Matrix
    rows: int
    columns: int
    depth: int
    batch: int

    def buffers(self) -> list[Buffer]:
        return [self.left.buffer, self.right.buffer, self.out.buffer]

    def written(self) -> list[Buffer]:
        return [self.out.buffer]


Axes = list[int]


def by_library(stage: Stage, target: Target) -> list[Statement]:
    """Copies of the factors that cuBLAS cannot read, the product, and a stage for its stores.

    Or nothing, where a kernel of our own is quicker.
    """
    work = stage.outputs * stage.depth
    if not stage.factors or work < target.library_from or stage.factors[0].dtype.kind != "f":
        return []
    stage = canonical(stage)
    stored = stage.result
    innermost = min(range(stage.rank), key=lambda axis: abs(stored.strides[axis]), default=None)
    if innermost is None:
        return []
    left, right = sorted(stage.factors, key=lambda factor: not factor.varies(innermost))
    roles = _Roles(stage, left, right)
    sizes = list(map(roles.size, (roles.rows, roles.columns, roles.depth, roles.batch)))
    if min(sizes[:3]) == 1 or max(sizes) > _LARGEST_INT:
        return []
    first, packs = roles.readable(left, roles.rows, roles.depth)
    second, more = roles.readable(right, roles.depth, roles.columns)
    out, endings = roles.matrix(stored, roles.rows, roles.columns), []
    if not out or out.is_transposed or stage.stores != (Store(stored, Accumulator(left.dtype)),):
        totals = roles.dense(left.dtype, roles.columns, roles.rows)
        out = roles.matrix(totals, roles.rows, roles.columns)
        ending = Stage(stage.extents, stores_from(stage, totals))
        endings = [canonical(ending.permuted(range(stage.rank)))]
    assert out is not None
    copied = [each.outputs * left.dtype.itemsize for each in (*packs, *more, *endings)]
    if target.library_from and not _repays(sizes, copied, len(packs + more), target):
        return []
    return [*packs, *more, Gemm(first, second, out, *sizes), *endings]


def _repays(sizes: list[int], copied: list[int], packs: int, target: Target) -> bool:
    """cuBLAS wastes what a narrow product leaves of its tiles, and each copy is a pass over memory."""
    rows, columns, depth, batch = sizes
    theirs = max(rows, _TILE) * max(columns, _TILE) * depth * batch / _LIBRARY_RATE
    theirs += sum(copied) / _COPY_RATE + len(copied) * target.launch * target.processors / 2
    fits = sum(copied[:packs]) <= _MOST_PACKED_BYTES
    return fits and theirs < math.prod(sizes) / _OWN_RATE


class _Roles:
    """A product's axes, by their part in a batch of matrices, each in the order of some factor."""

    def __init__(self, stage: Stage, left: Access, right: Access) -> None:
        self._extents = stage.extents
        larger = max(left, right, key=lambda factor: footprint(factor, stage.extents))

        def ordered(axes: Iterable[int], guide: Access) -> Axes:
            return sorted(axes, key=lambda axis: -abs(guide.strides[axis]))

        kept = range(stage.rank)
        self.rows = ordered((a for a in kept if left.varies(a) and not right.varies(a)), left)
        self.columns = ordered((a for a in kept if right.varies(a) and not left.varies(a)), right)
        self.batch = ordered((a for a in kept if left.varies(a) == right.varies(a)), larger)
        self.depth = ordered(stage.reduced_axes, larger)

    def size(self, axes: Axes) -> int:
        return math.prod(self._extents[axis] for axis in axes)

    def _stride(self, access: Access, axes: Axes) -> int:
        """The stride along the axes taken as one. Negative if they cannot be."""
        strides = access.strides
        is_even = all(strides[a] == strides[b] * self._extents[b] for a, b in pairwise(axes))
        return (strides[axes[-1]] if axes else 0) if is_even else -1

    def matrix(self, access: Access, down: Axes, across: Axes) -> Matrix | None:
        is_transposed = self._stride(access, down) != 1
        inner, outer = (across, down) if is_transposed else (down, across)
        stride, lead, apart = (self._stride(access, axes) for axes in (inner, outer, self.batch))
        fits = stride == 1 and self.size(inner) <= lead <= _LARGEST_INT and apart >= 0
        return Matrix(access.buffer, access.offset, is_transposed, lead, apart) if fits else None

    def dense(self, dtype: DType, outer: Axes, inner: Axes) -> Access:
        order = [*self.batch, *outer, *inner]
        return Access(Buffer(self.size(order), dtype), 0, dense_strides(self._extents, order))

    def readable(self, factor: Access, down: Axes, across: Axes) -> tuple[Matrix, list[Stage]]:
        """The factor as a matrix, and the copy that makes it one, as windows need."""
        if matrix := self.matrix(factor, down, across):
            return matrix, []
        outer, inner = sorted((down, across), key=lambda axes: -abs(factor.strides[axes[-1]]))
        packed = self.dense(factor.dtype, outer, inner)
        order = [*self.batch, *outer, *inner]
        copy = Stage(self._extents, (Store(packed, factor),)).permuted(order)
        return self.readable(packed, down, across)[0], [canonical(copy)]
