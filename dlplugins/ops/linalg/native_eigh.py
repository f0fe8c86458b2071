"""`eigh` in native code, for matrices that fit in one core's cache. Its signs are not LAPACK's."""

from collections.abc import Sequence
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


def _infer(a: Spec, has_vectors: bool) -> Bundle:
    """Room to work in, the two bands of the tridiagonal matrix, and the eigenvectors as rows."""
    side, stride = a.shape
    work, vectors = (Spec((n, stride), a.dtype) for n in (side + SPARE_ROWS, side * has_vectors))
    return Bundle((work, Spec((2, side), FLOAT64), vectors))


def _never_interpreted(*_: object, **__: object) -> NoReturn:
    raise ValueError("Only the CPU's native code has this routine.")


eigensolver = Primitive("eigensolver", _never_interpreted, _infer, listed=False)


def _stride(side: int, itemsize: int) -> int:
    """Whole vectors, and an odd number of lines, so that a column is spread over the cache's sets."""
    if side * itemsize <= _LINE:
        return max(1 << (side - 1).bit_length(), 2)
    return (-(-side * itemsize // _LINE) | 1) * _LINE // itemsize


def _decomposed(a: Value, has_vectors: bool) -> list[Value]:
    side, limits = a.shape[-1], np.finfo(a.dtype)
    i, j = np.arange(side)[:, None], np.arange(side)

    def one(a: Value) -> Sequence[Value]:
        whole = np.where(i >= j, a, a.T)
        size = np.abs(whole).max()
        # A power of two, which rounds nothing.
        scale = np.exp2(np.clip(np.floor(np.log2(size)), limits.minexp, limits.maxexp - 2))
        padding = (0, 0), (0, _stride(side, a.dtype.itemsize) - side)
        solved = eigensolver(np.pad(whole * (1 / scale), padding), has_vectors=has_vectors)
        _, bands, vectors = unbundled(solved, 3)
        values, others = bands[0], bands[0][:, None]
        ranks = ((others < values) | ((others == values) & (i < j))).sum(0)
        order = np.where(ranks[:, None] == j, i, 0).max(0)
        found = [(gather(values, order) * scale).astype(a.dtype)]
        found += [gather(vectors[:, :side], order)] if has_vectors else []
        return [np.isfinite(size) & (bands[1, -1] == 0), *found]

    is_solved, values, *rest = one(a) if a.ndim == 2 else map_blocks(one, [a], a.ndim - 2)
    # If it fails, the interpreter calls LAPACK.
    return [guarded(x, is_solved, error=LinAlgError, message="") for x in (values, *rest)]


def _eigh(a: Value) -> Value:
    values, rows = _decomposed(a, True)
    return bundle(values, rows.mT)


eigh = Composite(_eigh, "native_eigh", listed=False)
eigvalsh = Composite(lambda a: _decomposed(a, False)[0], "native_eigvalsh", listed=False)
