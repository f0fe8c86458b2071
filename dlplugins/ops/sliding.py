"""NumPy's sliding windows, and its convolution of two vectors."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dlplugins.core.errors import ArgumentError, ShapeError, UnsupportedError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.op import as_value
from dlplugins.graph.op_types import Composite, LazyDeltas
from dlplugins.graph.sizes import hint
from dlplugins.graph.spans import span, whole
from dlplugins.graph.spec import Value, spec_of
from dlplugins.ops.elementwise import cast
from dlplugins.ops.products import contract
from dlplugins.ops.shapes import embed, integers, moveaxis, normal_axis, shape_of, sliced, windows

_LONGEST_UNROLLED = 8


@Composite
def long_windows(x: Value, axis: int, size: int) -> Value:
    """The derivative of `windows` itself has a term for each position in the window."""
    return windows(x, windows=((axis, size, 1, 1),))


long_windows.linear = 1


@long_windows.derivative
def _(delta: Value, out: Value, x: Value, axis: int, size: int) -> LazyDeltas:
    """Sums antidiagonals. Rows that are read one element shorter each move one place along."""
    delta = moveaxis(delta, axis, -2)
    delta = delta if hint(delta.shape[-2]) < hint(size) else delta.mT
    *batch, rows, _ = delta.shape
    length = x.shape[axis]
    padded = embed(delta, shape=(*batch, rows, length + 1), region=tuple(map(whole, delta.shape)))
    flat = sliced(padded.reshape(*batch, rows * (length + 1)), len(batch), slice(rows * length))
    return [moveaxis(flat.reshape(*batch, rows, length).sum(-2), -1, axis)]


@implements(sliding_window_view)
def _sliding_window_view(
    x: Value,
    window_shape: object,
    axis: object = None,
    *,
    subok: bool = False,
    writeable: bool = False,
) -> Value:
    if writeable:
        raise UnsupportedError("A layer is immutable, so its windows cannot be `writeable`.")
    sizes = integers(window_shape, "`window_shape`")
    given = range(x.ndim) if axis is None else integers(axis, "An axis")
    axes = [normal_axis(each, x.ndim) for each in given]
    if len(sizes) != len(axes):
        raise ShapeError(f"`window_shape` {sizes} must have a length for each of the axes {axes}.")
    for each, size in zip(axes, sizes, strict=True):
        is_long = size > _LONGEST_UNROLLED
        x = (
            long_windows(x, axis=each, size=size)
            if is_long
            else windows(x, windows=((each, size, 1, 1),))
        )
    return x


@Composite
def sliding_dot(x: Value, kernel: Value, before: int, after: int) -> Value:
    """The kernel's product with each window of `x`, which has that many zeros at its ends."""
    padded = embed(x, shape=(before + x.size + after,), region=(span(before, x.size),))
    view = windows(padded, windows=((0, kernel.size, 1, 1),))
    return contract(view, kernel, labels=("ik", "k", "i"))


sliding_dot.linear = 2
sliding_dot.interpreted(
    lambda x, kernel, before, after: np.correlate(np.pad(x, (before, after)), kernel)
)


@sliding_dot.derivative
def _(delta: Value, out: Value, x: Value, kernel: Value, before: int, after: int) -> LazyDeltas:
    reach = kernel.size - 1
    return [
        lambda: sliding_dot(delta, np.flip(kernel), before=reach - before, after=reach - after),
        lambda: sliding_dot(x, delta, before=before, after=after),
    ]


@Composite
def vector_correlation(a: Value, v: Value, mode: str, flips: bool) -> Value:
    is_swapped = a.size < v.size
    x, kernel = (v, a) if is_swapped else (a, v)
    size = kernel.size
    before, after = {
        "valid": (0, 0),
        "same": (size // 2, size - 1 - size // 2),
        "full": (size - 1, size - 1),
    }[mode]
    out = sliding_dot(x, np.flip(kernel) if flips else kernel, before=before, after=after)
    return np.flip(out) if is_swapped and not flips else out


def _correlation(flips: bool, a: object, v: object, mode: str) -> Value:
    if mode not in ("valid", "same", "full"):
        raise ArgumentError(f'`mode` is "valid", "same" or "full", not {mode!r}.')
    pair = [as_value(a), as_value(v)]
    dtype = np.result_type(*(spec_of(each).dtype for each in pair))
    if any(len(shape_of(each)) > 1 or not spec_of(each).size for each in pair):
        shapes = " and ".join(str(shape_of(each)) for each in pair)
        raise ShapeError(f"convolve and correlate take vectors that are not empty, not {shapes}.")
    vectors = (np.atleast_1d(cast(each, dtype)) for each in pair)
    return vector_correlation(*vectors, mode=mode, flips=flips)


implements(np.convolve)(lambda a, v, mode="full": _correlation(True, a, v, mode))
implements(np.correlate)(lambda a, v, mode="valid": _correlation(False, a, v, mode))
