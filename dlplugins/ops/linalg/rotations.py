"""How orthogonal vectors turn into one another, where their values may be tied.

Tied vectors are any basis of their span, and have no derivative. A function of the span alone has
one, and its deltas cancel. They cancel too for a function that weighs the vectors by their values,
but there the quotient of the two zeros is needed and has been lost, so the result is NaN.
`spectral_functions.py` keeps it for the usual spellings.
"""

import numpy as np

from dlplugins.graph.spec import Value
from dlplugins.ops.elementwise import chain, stop_gradient
from dlplugins.ops.linalg.lapack import on_diagonal

_NOISE = 16
"""Units of rounding."""


def noise_of(sizes: Value) -> Value:
    return sizes * (_NOISE * float(np.finfo(sizes.dtype).eps))


def pairs(x: Value) -> tuple[Value, Value]:
    return x[..., None], x[..., None, :]


def column_sizes(delta: Value) -> Value:
    sizes: Value = np.sqrt(np.square(stop_gradient(delta)).sum(-2))
    return sizes


def _cancels(twist: Value, sizes: Value) -> Value:
    """Never where the deltas are zero, which is where forward mode transposes a rule."""
    return np.abs(twist) < noise_of(np.add(*pairs(sizes)))


def over_gaps(twist: Value, sizes: Value, values: Value, of_values: Value | None) -> Value:
    """`twist[i, j] / (values[j] - values[i])`, and 0 on the diagonal.

    `twist` is antisymmetric, and was made from deltas whose columns have those `sizes`.
    """
    same = on_diagonal(values.shape[-1])
    left, right = pairs(values)
    gaps = right - left
    is_tied = np.abs(gaps) <= noise_of(np.maximum(np.abs(left), np.abs(right)))
    twist = np.where(same, 0, twist)
    cancels = _cancels(twist, sizes)
    slopes = 1 / np.where(same, 1, np.where(is_tied, 0, gaps))
    if of_values is None:  # Rounding is taken from the value alone, and not from its derivative.
        return chain(twist - stop_gradient(np.where(cancels, twist, 0)), slopes)
    # A vector with no delta may have been weighed by 0, which its value's delta gives away.
    is_used, has_delta = np.logical_or(*pairs(of_values != 0)), np.add(*pairs(sizes)) != 0
    is_close = np.abs(gaps) <= noise_of(largest(values))
    is_lost = np.where(has_delta, cancels & is_close, is_used & is_tied) & ~same
    return chain(twist, slopes) + nan_where(is_lost, values)


def largest(values: Value) -> Value:
    """They are sorted, so it is at one end."""
    return np.maximum(np.abs(values[..., None, :1]), np.abs(values[..., None, -1:]))


def nan_where(test: Value, like: Value) -> Value:
    marks: Value = np.where(test, like.dtype.type(np.nan), like.dtype.type(0))
    return marks


def from_complement(basis: Value, delta: Value, kept: int) -> tuple[Value, Value]:
    """The first `kept` columns of a square basis, and a delta for them that stands for all of it.

    The others are any basis of the complement, so all of them are tied.
    """
    first, rest, of_rest = basis[..., :kept], basis[..., kept:], delta[..., kept:]
    turned = stop_gradient(rest).mT @ of_rest
    twist = np.where(on_diagonal(rest.shape[-1]), 0, turned - turned.mT)
    sizes = column_sizes(of_rest)
    undefined = chain(twist, nan_where(~_cancels(twist, sizes), basis)).sum((-2, -1), keepdims=True)
    if rest.shape[-1] > 1:  # Their tangents are NaN, which unused ones must not hand on.
        rest = np.where(sizes[..., None, :] == 0, stop_gradient(rest), rest)
    return first, delta[..., :kept] - rest @ (of_rest.mT @ first) + undefined
