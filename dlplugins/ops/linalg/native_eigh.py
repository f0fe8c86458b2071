"""`eigh` in native code, for matrices that fit in one core's cache. Its signs are not LAPACK's."""

from functools import partial
from typing import NoReturn

import numpy as np

from dlplugins.graph.op_types import Composite, Primitive, bundle, unbundled
from dlplugins.graph.sizes import varies
from dlplugins.graph.spec import FLOAT64, Bundle, Spec, Value
from dlplugins.ops.blocks import map_blocks
from dlplugins.ops.checks import guarded
from dlplugins.ops.indexing import gather
from dlplugins.ops.linalg.lapack import LinAlgError

SPARE_ROWS = 4
_MOST_BYTES = 640 << 10
_LINE = 64


def applies(a: Spec) -> bool:
    side = a.shape[-1]
    return not varies(side) and 0 < side * side * a.dtype.itemsize <= _MOST_BYTES


def _infer(a: Spec, places: Spec) -> Bundle:
    """Room to work in, the two bands of a tridiagonal matrix, and a row for each eigenvector, which
    has its entries at those `places`.
    """
    side, stride = a.shape
    vectors = Spec((side, places.size and _stride(places.size, a.dtype.itemsize)), a.dtype)
    return Bundle((Spec((side + SPARE_ROWS, stride), a.dtype), Spec((2, side), FLOAT64), vectors))


def _never_interpreted(*_: object, **__: object) -> NoReturn:
    raise ValueError("Only the CPU's native code has this routine.")


eigensolver = Primitive("eigensolver", _never_interpreted, _infer, listed=False)


def _stride(side: int, itemsize: int) -> int:
    """Whole vectors, and an odd number of lines, so that a column is spread over the cache's sets."""
    if side * itemsize <= _LINE:
        return max(1 << (side - 1).bit_length(), 2)
    return (-(-side * itemsize // _LINE) | 1) * _LINE // itemsize


def _solved(a: Value, places: Value) -> list[Value]:
    """Whether it succeeded, the eigenvalues in order, and those entries of their vectors."""
    side, limits = len(a), np.finfo(a.dtype)
    i, j = np.arange(side)[:, None], np.arange(side)
    whole = np.where(i >= j, a, a.T)
    size = np.abs(whole).max()
    # A power of two, which rounds nothing.
    scale = np.exp2(np.clip(np.floor(np.log2(size)), limits.minexp, limits.maxexp - 2))
    padded = np.pad(whole * (1 / scale), [(0, 0), (0, _stride(side, a.dtype.itemsize) - side)])
    _, bands, vectors = unbundled(eigensolver(padded, places), 3)
    values, others = bands[0], bands[0][:, None]
    ranks = ((others < values) | ((others == values) & (i < j))).sum(0)
    order = np.where(ranks[:, None] == j, i, 0).max(0)
    found = [
        np.isfinite(size) & (bands[1, -1] == 0),
        (gather(values, order) * scale).astype(a.dtype),
    ]
    return found + ([gather(vectors[:, : len(places)], order)] if len(places) else [])


def _checked(is_solved: Value, *results: Value) -> list[Value]:
    """If it fails, the interpreter calls LAPACK."""
    return [guarded(x, is_solved, error=LinAlgError, message="") for x in results]


def _each(a: Value, places: Value) -> list[Value]:
    solve = partial(_solved, places=places)
    return _checked(*(solve(a) if a.ndim == 2 else map_blocks(solve, [a], a.ndim - 2)))


def _eigh(a: Value) -> Value:
    values, rows = _each(a, np.arange(a.shape[-1]))
    return bundle(values, rows.mT)


def _eigh_in_halves(a: Value) -> Value:
    """For one matrix and two threads. Each finds the values, and half of every vector's entries."""
    side = len(a)
    places = np.minimum(np.arange(side + side % 2), side - 1).reshape(2, -1)
    values, rows = _checked(*map_blocks(_solved, [a[None], places]))
    return bundle(values[0], rows.transpose(1, 0, 2).reshape(side, -1)[:, :side].T)


eigh, eigh_in_halves = (
    Composite(each, f"native{each.__name__}", listed=False) for each in (_eigh, _eigh_in_halves)
)
eigvalsh = Composite(lambda a: _each(a, np.arange(0))[0], "native_eigvalsh", listed=False)
