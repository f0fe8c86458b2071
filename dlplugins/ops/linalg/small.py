"""Elimination in native code, for matrices so small that a call to LAPACK would be most of the work.

The stack is the last axis, so that it fills the vectors. Each turn of a loop has one shape, and
masks what is finished. The composites stand in for operations that have their own derivatives.
"""

import math
from collections.abc import Sequence

import numpy as np

from dlplugins.graph.op_types import Composite, broadcast_shape, bundle
from dlplugins.graph.sizes import varies
from dlplugins.graph.spec import INT64, Shape, Spec, Value
from dlplugins.ops.blocks import fold_blocks
from dlplugins.ops.checks import guarded
from dlplugins.ops.indexing import gather
from dlplugins.ops.linalg.lapack import LinAlgError, diagonal_of, identity_like

_LARGEST_SIDE = 16
_MOST_COLUMNS = 64


def applies(*specs: Spec) -> bool:
    """The first is of the square matrices, and the last of any right sides."""
    side, columns = specs[0].shape[-1], specs[-1].shape[-1]
    return not varies(side, columns) and 0 < side <= _LARGEST_SIDE and 0 < columns <= _MOST_COLUMNS


def applies_to_qr(a: Spec) -> bool:
    return not varies(*a.shape[-2:]) and all(0 < n <= _LARGEST_SIDE for n in a.shape[-2:])


def _stack_last(x: Value, leading: Shape) -> Value:
    whole = np.broadcast_to(x, leading + x.shape[-2:])
    return whole.reshape(math.prod(leading), *x.shape[-2:]).transpose(1, 2, 0)


def _stack_first(x: Value, leading: Shape) -> Value:
    return x.transpose(2, 0, 1).reshape(leading + x.shape[:2])


def _places(rows: int, columns: int) -> tuple[Value, Value]:
    return np.arange(rows).reshape(rows, 1, 1), np.arange(columns).reshape(1, columns, 1)


def _column(x: Value, k: Value) -> Value:
    return gather(x.transpose(1, 0, 2), k)[:, None]


def _lu(a: Value) -> Value:
    """With LAPACK's choice of pivots."""
    leading, side = a.shape[:-2], a.shape[-1]
    i, j = _places(side, side + 1)
    rows = i.astype(a.dtype)

    def turn(work: Value, sign: Value, k: Value) -> Sequence[Value]:
        sizes = np.where(i >= k, np.abs(_column(work, k)), -1)
        # With NaN no row is the largest, and the last is taken.
        chosen = np.where(sizes == sizes.max(0), rows, side - 1).min(0)
        top = np.where(rows == chosen, work, 0).sum(0)
        work = np.where(i == k, top, np.where(rows == chosen, gather(work, k), work))
        pivot = gather(top, k)
        ratios = _column(work, k) / np.where(pivot == 0, 1, pivot)
        reduced = np.where(j == k, ratios, work - ratios * top)
        following = np.where((i > k) & (j >= k) & (j < side), reduced, work)
        return following, np.where(chosen[0] == k, sign, -sign)

    # One more column numbers the rows, and is swapped with them.
    count = math.prod(leading)
    numbers = np.ones_like(a, shape=(side, 1, count)) * rows
    start = np.concatenate([_stack_last(a, leading), numbers], 1), np.ones_like(a, shape=(count,))
    work, sign = fold_blocks(turn, start, [np.arange(side)], side)
    transposed = _stack_first(work, leading).mT
    order = transposed[..., side:, :].astype(INT64)
    return bundle(transposed[..., :side, :], order, sign.reshape(leading))


def _substituted(triangle: Value, b: Value, lower: bool, is_unit: bool = False) -> Value:
    """Reads only that half of `triangle`, and not its diagonal if that `is_unit`."""
    leading, side = broadcast_shape("solve", [triangle.shape[:-2], b.shape[:-2]]), b.shape[-2]
    i, _ = _places(side, 0)
    columns = _stack_last(triangle.mT, leading)

    def turn(x: Value, k: Value) -> Sequence[Value]:
        column = gather(columns, k)[:, None]
        row = gather(x, k) if is_unit else gather(x, k) / gather(column, k)
        return [np.where(i == k, row, np.where(i > k if lower else i < k, x - column * row, x))]

    turns = np.arange(side)[:: 1 if lower else -1]
    (x,) = fold_blocks(turn, [_stack_last(b, leading)], [turns], side)
    return _stack_first(x, leading)


def _checked(x: Value, condition: Value) -> Value:
    """If it fails, the interpreter runs the operation itself, which names the cause."""
    return guarded(x, condition, error=LinAlgError, message="")


def _solve(a: Value, factors: Value, order: Value, b: Value, transposed: bool) -> Value:
    i, j = (each[..., 0] for each in _places(a.shape[-1], a.shape[-1]))

    def moved(is_source: Value, x: Value) -> Value:
        rows: Value = np.where(is_source[..., None], x[..., None, :, :], 0).sum(-2)
        return rows

    if transposed:
        x = moved(order == i, _substituted(factors, _substituted(factors, b, True), False, True))
    else:
        halfway = _substituted(factors.mT, moved(order.mT == j, b), True, True)
        x = _substituted(factors.mT, halfway, False)
    return _checked(x, diagonal_of(factors) != 0)


def _inv(a: Value, factors: Value, order: Value) -> Value:
    return _solve(a, factors, order, identity_like(a), False)


def _solve_triangular(a: Value, b: Value, lower: bool, transposed: bool) -> Value:
    x = _substituted(a.mT if transposed else a, b, lower != transposed)
    return _checked(x, diagonal_of(a) != 0)


def _cholesky(a: Value) -> Value:
    leading, side = a.shape[:-2], a.shape[-1]
    i, j = _places(side, side)

    def turn(work: Value, k: Value) -> Sequence[Value]:
        row = gather(work, k)
        row = row / np.sqrt(gather(row, k))
        return [np.where(i == k, row, np.where(i > k, work - row[:, None] * row, work))]

    (work,) = fold_blocks(turn, [_stack_last(a.mT, leading)], [np.arange(side)], side)
    factor = _stack_first(np.where(j >= i, work, 0), leading).mT
    return _checked(factor, diagonal_of(factor) > 0)


def _qr(a: Value, complete: bool) -> Value:
    """With LAPACK's reflections, and in float64 as NumPy is, so that both find the same rank."""
    leading, (rows, columns) = a.shape[:-2], a.shape[-2:]
    i, j = _places(rows, columns + rows)

    def turn(work: Value, k: Value) -> Sequence[Value]:
        x = np.where(i >= k, _column(work, k), 0)
        size, first = np.abs(x).max(0), gather(x, k)
        is_needed = np.where(i > k, np.abs(x), 0).max(0) != 0
        size = np.where(is_needed, size, 1)
        norm = np.copysign(np.sqrt(np.square(x / size).sum(0)) * size, first)
        u = np.where(i == k, 1, x / (first + norm))
        reflected = work - u * ((u * work).sum(0) * (first / norm + 1))
        return [np.where(is_needed & (i >= k) & (j >= k), reflected, work)]

    # The same reflections turn an identity beside the matrix into the transpose of Q.
    start = _stack_last(a.astype(float), leading)
    beside = np.ones_like(start, shape=(rows, rows, start.shape[-1])) * np.eye(rows)[..., None]
    count, kept = min(rows, columns), rows if complete else min(rows, columns)
    (work,) = fold_blocks(turn, [np.concatenate([start, beside], 1)], [np.arange(count)], count)
    whole = _stack_first(
        np.where(j >= np.minimum(i, columns), work, 0)[:kept].astype(a.dtype), leading
    )
    return bundle(whole[..., columns:].mT, whole[..., :columns])


lu, solve, inv, solve_triangular, cholesky, qr = (
    Composite(each, f"small{each.__name__}", listed=False)
    for each in (_lu, _solve, _inv, _solve_triangular, _cholesky, _qr)
)
