"""`np.cov` and `np.corrcoef`."""

import numpy as np
from numpy.typing import DTypeLike

from dlplugins.core.errors import ArgumentError, ShapeError, UnsupportedError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_value
from dlplugins.graph.spec import FLOAT64, DType, Value
from dlplugins.ops.checks import guarded
from dlplugins.ops.elementwise import as_dtype, cast
from dlplugins.ops.shapes import reshape


def _variables(given: object, rowvar: bool, dtype: DType) -> Value:
    """A row for each."""
    x = as_dtype(given, dtype)
    if x.ndim > 2:
        raise ShapeError(f"A covariance is of vectors or matrices, not of the shape {x.shape}.")
    return x.reshape(1, x.size) if x.ndim < 2 else x if rowvar else x.T


def _weights(given: object, name: str, length: int) -> Value:
    weights = as_dtype(given, FLOAT64)
    if weights.shape != (length,):
        raise ShapeError(f"`{name}` of shape {weights.shape} cannot weight {length} observations.")
    is_valid, message = ~(weights < 0), f"`{name}` cannot be negative."
    if name == "fweights":
        is_valid = is_valid & (weights == np.rint(weights))
        message = "`fweights` must be whole numbers, and cannot be negative."
    return guarded(weights, is_valid, error=ArgumentError, message=message)


@implements(np.cov)
def _cov(
    m: object,
    y: object = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: object = None,
    aweights: object = None,
    *,
    dtype: DTypeLike | None = None,
) -> Value:
    dtype = FLOAT64 if dtype is None else np.dtype(dtype)
    if dtype.kind != "f":
        raise UnsupportedError(f"A covariance of layers needs a floating `dtype`, not {dtype}.")
    if ddof is not None and (isinstance(ddof, Node) or ddof != int(ddof)):
        raise ArgumentError(f"cov's `ddof` must be a plain integer, not {ddof}.")
    ddof = int(not bias) if ddof is None else int(ddof)
    x = _variables(m, rowvar, dtype)
    if y is not None:
        x = np.concatenate([x, _variables(y, rowvar, dtype)])
    length = x.shape[1]
    if fweights is None and aweights is None:
        weighted = centred = x - x.mean(1, keepdims=True)
        freedom = as_value(max(length - ddof, 0))
    else:
        trust = 1.0 if aweights is None else _weights(aweights, "aweights", length)
        weights = trust * (1.0 if fweights is None else _weights(fweights, "fweights", length))
        total = np.sum(weights)
        centred = x - cast(np.sum(x * weights, 1, keepdims=True) / total, dtype)
        weighted = centred * weights
        freedom = np.maximum(total - ddof * np.sum(weights * trust) / total, 0)
    return np.squeeze(centred @ weighted.T / freedom)


@implements(np.corrcoef)
def _corrcoef(
    x: object, y: object = None, rowvar: bool = True, *, dtype: DTypeLike | None = None
) -> Value:
    covariance = _cov(x, y, rowvar, dtype=dtype)
    spread = np.sqrt(np.diagonal(np.atleast_2d(covariance)))
    return reshape(np.clip(covariance / spread[:, None] / spread, -1, 1), shape=covariance.shape)
