"""How each operation on arrays takes a batch. `batching_loops` has those that hold programs."""

from typing import Any

import numpy as np

from dlplugins.graph.op import Op
from dlplugins.graph.op_types import Bundler, unbundled
from dlplugins.graph.spans import whole
from dlplugins.graph.spec import UINT64, Shape, Value, broadcast_shapes
from dlplugins.ops import (
    attention,
    checks,
    convolution,
    draws,
    indexing,
    ordering,
    shapes,
    statistics,
)
from dlplugins.ops.batching import Batched, Rows, Site, batched, rule
from dlplugins.ops.dft import Transform, dft
from dlplugins.ops.elementwise import cast
from dlplugins.ops.linalg import Lapack
from dlplugins.ops.modes import moving
from dlplugins.ops.products import Labels, contract
from dlplugins.ops.reductions import Reduction
from dlplugins.ops.shapes import arange, moveaxis, reshape


def _shifted(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


# For each parameter that names axes or extents: its value with a batch of that size in front.
_WITH_BATCH: dict[str, Any] = {
    "shape": lambda shape, size: (size, *shape),
    "region": lambda region, size: (whole(size), *region),
    "strides": lambda strides, size: (1, *strides),
    "windows": lambda windows, size: tuple((axis + 1, *rest) for axis, *rest in windows),
    "axis": lambda axis, size: axis + (axis >= 0),
    "axes": lambda axes, size: _shifted(axes),
}


@rule(shapes.reshape, shapes.select, shapes.embed, shapes.windows, shapes.concatenate)
@rule(shapes.interleave, Reduction, statistics.sort, statistics.argsort, checks.bounded)
def _along_other_axes(site: Site, *operands: Rows, **params: object) -> Value:
    moved = {
        name: _WITH_BATCH[name](x, site.size) for name, x in params.items() if name in _WITH_BATCH
    }
    return site.op(*(each.stacked(site.size) for each in operands), **params | moved)


@rule(shapes.transpose)
def _transpose(site: Site, x: Rows, axes: tuple[int, ...]) -> Value:
    return site.op(x.value, axes=(0, *_shifted(axes)))


@rule(shapes.broadcast)
def _broadcast(site: Site, x: Rows, shape: Shape) -> Value:
    return site.op(x.with_rank(len(shape)), shape=(site.size, *shape))


@rule(moving, checks.guarded, ordering.after, ordering.contiguous, ordering.stored)
def _like_the_first(site: Site, *operands: Rows, **params: object) -> Rows:
    return operands[0]._replace(value=site.op(*(each.value for each in operands), **params))


@rule(shapes.positions, checks.check)
def _alike_for_all(site: Site, *operands: Rows, **params: object) -> Rows:
    return Rows(site.op(*(each.value for each in operands), **params), False, site.spec)


@rule(Bundler)
def _bundled(site: Site, *operands: Rows) -> Batched:
    parts = unbundled(site.op(*(each.value for each in operands)), len(operands))
    return [each._replace(value=part) for each, part in zip(operands, parts, strict=True)]


@rule(Lapack)
def _stacks(site: Site, *operands: Rows, **params: object) -> Value:
    rank = max(len(each.spec.shape) for each in operands)
    return site.op(*(each.with_rank(rank) for each in operands), **params)


@rule(contract)
def _contract(site: Site, left: Rows, right: Rows, labels: Labels) -> Value:
    row = chr(max(map(ord, "".join(labels) + "z")) + 1)
    own = row * left.is_mapped + labels[0], row * right.is_mapped + labels[1], row + labels[2]
    return contract(left.value, right.value, labels=own)


def _row_numbers(size: int, rank: int) -> Value:
    return reshape(arange(size), shape=(size, *[1] * rank))


def _picked(indices: tuple[Rows, ...]) -> Shape:
    shape = broadcast_shapes(*(each.spec.shape for each in indices))
    assert shape is not None
    return shape


@rule(indexing.gather)
def _gather(site: Site, x: Rows, *indices: Rows) -> Value:
    rank = len(_picked(indices))
    if not any(each.is_mapped for each in indices):  # Each index then takes a longer row.
        taken = site.op(moveaxis(x.value, 0, len(indices)), *(each.value for each in indices))
        return moveaxis(taken, rank, 0)
    own = [_row_numbers(site.size, rank)] * x.is_mapped
    return site.op(x.value, *own, *(each.with_rank(rank) for each in indices))


@rule(indexing.scatter)
def _scatter(site: Site, values: Rows, *indices: Rows, shape: Shape) -> Value:
    rank = len(_picked(indices))
    places = _row_numbers(site.size, rank), *(each.with_rank(rank) for each in indices)
    return site.op(values.stacked(site.size), *places, shape=(site.size, *shape))


def _joined(x: Value) -> Value:
    return reshape(x, shape=(x.shape[0] * x.shape[1], *x.shape[2:]))


@rule(indexing.scatter_set)
def _scatter_set(site: Site, x: Rows, values: Rows, places: Rows, is_distinct: bool) -> Value:
    apart = places.value + _row_numbers(site.size, 1) * x.spec.shape[0]
    given = map(_joined, (x.stacked(site.size), values.stacked(site.size), apart))
    return reshape(site.op(*given, is_distinct=is_distinct), shape=(site.size, *x.spec.shape))


@rule(indexing.last_writers)
def _last_writers(site: Site, places: Rows, size: int) -> Value:
    rows = _row_numbers(site.size, 1)
    found = site.op(_joined(places.value + rows * size), size=site.size * size)
    return reshape(found, shape=places.value.shape) - rows * places.spec.shape[0]


@rule(draws.random_key)
def _random_key(site: Site, *counters: Rows, word: int) -> Value:
    key: Value = np.full(1, draws.first_key(word), UINT64)
    for counter in counters:
        key = draws.mixed_key(key + cast(counter.value, UINT64))
    return key


@rule(attention.attention)
def _attention(site: Site, *operands: Rows, **params: Any) -> Value | None:
    if len(operands) > 3 + params["is_masked"]:  # Each row has its own dropout.
        return None
    rank = len(site.spec.shape)
    q = Rows(operands[0].stacked(site.size), True, operands[0].spec)
    return site.op(*(each.with_rank(rank) for each in (q, *operands[1:])), **params)


# If only the left or only the right operand is mapped: its axis that takes the batch in, and the
# axis of the result that gives it back. If both are, it joins the groups.
_FOLDED_INTO: dict[Op, tuple[tuple[int, int], tuple[int, int]]] = {
    convolution.correlate: ((0, 0), (-1, -1)),
    convolution.correlate_transposed: ((0, 0), (0, -1)),
    convolution.correlate_kernel: ((-1, 0), (-1, -1)),
}


@rule(*_FOLDED_INTO)
def _convolution(site: Site, left: Rows, right: Rows, **params: object) -> Value | Batched:
    are_both = left.is_mapped and right.is_mapped
    if are_both and site.op is convolution.correlate_kernel:  # A product with no copies.
        body = convolution.correlate_kernel.body((left.spec, right.spec), tuple(params.items()))
        found: Batched = batched(body, [left, right], site.size)[0]
        return found
    into, back = (-2, -2) if are_both else _FOLDED_INTO[site.op][right.is_mapped]

    def folded(x: Rows) -> Value:
        shape, axis = list(x.spec.shape), into % len(x.spec.shape)
        shape[axis] *= site.size
        return reshape(moveaxis(x.value, 0, axis), shape=tuple(shape)) if x.is_mapped else x.value

    shape, axis = site.spec.shape, back % len(site.spec.shape)
    out = site.op(folded(left), folded(right), **params)
    return moveaxis(reshape(out, shape=(*shape[:axis], site.size, *shape[axis:])), axis, 0)


@rule(dft)
def _dft(site: Site, *parts: Rows, transform: Transform) -> Value:
    shifted = transform._replace(axis=transform.axis + 1)
    return dft(*(part.stacked(site.size) for part in parts), transform=shifted)
