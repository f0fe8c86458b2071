"""Finds the products that are large and regular enough for cuBLAS."""

from typing import Any, NamedTuple

from dlplugins.machines.cuda.target import Target
from dlplugins.machines.kernel import Access, Buffer, Stage, Store, Total, dense_strides, is_native
from dlplugins.machines.reshaping import simplest, stores_from

_LARGEST_INT = 2**31 - 1


class Matrix(NamedTuple):
    """As cuBLAS has it: by columns, which lie `lead` elements apart."""

    buffer: Buffer
    offset: int
    is_transposed: bool
    lead: int
    batch_stride: int


class Product(NamedTuple):
    """`out = left @ right`, `batch` times."""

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


def by_library(stage: Stage, target: Target) -> list[Any]:
    """The product, and a stage for the stores that were attached to it. Or nothing."""
    if not stage.factors or stage.outputs * stage.depth < target.library_from:
        return []
    stage = simplest(stage)
    dtype, shape = stage.factors[0].dtype, stage.extents[: stage.rank]
    totals = Access(Buffer(stage.outputs, dtype), 0, (*dense_strides(shape), *[0] * stage.reduced))
    bare = simplest(stage.with_stores([Store(totals, Total(dtype))]))
    if dtype.kind != "f" or not is_native(dtype) or not (product := _as_product(bare)):
        return []
    ending = Stage(stage.extents, stores_from(stage, totals)).permuted(range(stage.rank))
    return [product, simplest(ending)]


def _as_product(stage: Stage) -> Product | None:
    out, extents = stage.stores[0].target, stage.extents
    if stage.reduced != 1 or stage.rank not in (2, 3) or max(extents) > _LARGEST_INT:
        return None
    rows, depth = out.strides.index(1), stage.rank
    left, right = sorted(stage.factors, key=lambda factor: not factor.varies(rows))
    others = [axis for axis in range(stage.rank) if axis != rows]
    columns = max((a for a in others if not left.varies(a)), key=extents.__getitem__, default=None)
    if columns is None or right.varies(rows):
        return None
    batch = [axis for axis in others if axis != columns]

    def matrix(access: Access, down: int, across: int) -> Matrix | None:
        is_transposed = access.strides[down] != 1
        inner, outer = (across, down) if is_transposed else (down, across)
        lead, apart = access.strides[outer], sum(access.strides[axis] for axis in batch)
        fits = access.strides[inner] == 1 and extents[inner] <= lead <= _LARGEST_INT and apart >= 0
        return Matrix(access.buffer, access.offset, is_transposed, lead, apart) if fits else None

    a, b, c = matrix(left, rows, depth), matrix(right, depth, columns), matrix(out, rows, columns)
    if a is None or b is None or c is None:
        return None
    count = extents[batch[0]] if batch else 1
    return Product(a, b, c, extents[rows], extents[columns], extents[depth], count)
