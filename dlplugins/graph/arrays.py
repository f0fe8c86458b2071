"""The border between users' data and ours."""

import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np

from dlplugins.core.errors import DLPluginsError, DTypeError, ShapeError
from dlplugins.graph.spec import PYTHON_NUMBERS, DType, HugeInteger, Shape, Spec, Value, is_numeric

Array = np.ndarray
T = TypeVar("T")

COMMON_DTYPES = frozenset(map(np.dtype, (np.float32, np.float64, np.int64)))
CACHE_LINE = 64
_PAGE = 4096
_DLPACK_CUDA = 2
_ROWS_IN_CACHE = 4096
_NUMBERS = (int, float, complex, np.integer, np.inexact, np.bool_)
_allocations = itertools.count()


def is_masked(data: object) -> bool:
    """Only a subclass can be, which spares most programs the import of `np.ma`."""
    return isinstance(data, np.ndarray) and type(data) is not np.ndarray and np.ma.is_masked(data)


def is_array(data: object) -> bool:
    """Whether it is an array of any library."""
    return hasattr(data, "__array__") or hasattr(data, "__dlpack__")


def is_on_gpu(data: object) -> bool:
    try:
        return hasattr(data, "__dlpack_device__") and data.__dlpack_device__()[0] == _DLPACK_CUDA
    except BufferError:  # It is spread over several devices.
        return False


class GpuArray:
    """An array of ours in a GPU's memory. NumPy reads it by copying it to the host."""

    copy_of: ClassVar[Callable[[object], Value] | None] = None
    """Once a GPU is in use: copies another library's array within it."""
    spec: Spec


def input_snapshot(data: object) -> Value:
    """A snapshot to be a graph's input, which stays on the GPU if it lies there."""
    if GpuArray.copy_of and is_on_gpu(data):
        return GpuArray.copy_of(_exportable(data))
    return snapshot(data)


def on_host(value: Value) -> Value:
    return np.asarray(value) if isinstance(value, GpuArray) else value


def snapshot(data: object) -> Array:
    """A private copy of users' data: a Python number, or a C-ordered array of numbers."""
    if type(data) is np.ndarray and data.dtype in COMMON_DTYPES:
        return data.copy()
    if type(data) in PYTHON_NUMBERS:
        fits = type(data) is not int or -(2**63) <= data < 2**64
        return data if fits else HugeInteger(data)  # type: ignore[arg-type, return-value]
    if is_masked(data):
        raise DTypeError("The data has masked entries. Fill them first, as with `.filled(0)`.")
    try:
        # Given `copy=True`, NumPy would warn of the older `__array__` that PyTorch has.
        array = _joined_columns(data) if _is_mixed_table(data) else _as_array(data).copy()
    except DLPluginsError:
        raise
    except ValueError as error:
        raise ShapeError(f"The data is not rectangular: {error}") from None
    except (TypeError, RuntimeError, BufferError) as error:
        raise DTypeError(f"NumPy cannot read this {type(data).__name__}: {error}") from None
    if not is_numeric(array.dtype):
        array = _numbers_from(array, type(data).__name__)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _exportable(data: Any) -> Any:
    """PyTorch hands over no tensor that requires a gradient, a lazy conjugate, or floats that
    NumPy lacks.
    """
    if not hasattr(data, "requires_grad") or not hasattr(data, "detach"):
        return data
    if str(data.dtype).startswith("torch.complex"):
        return data.detach().resolve_conj()
    is_exotic = str(data.dtype).startswith(("torch.bfloat16", "torch.float8"))
    return data.detach().float() if is_exotic else data.detach()


def _as_array(data: object) -> Array:
    if isinstance(data, list | tuple):
        try:
            return np.asarray(data)
        except (TypeError, RuntimeError) as error:
            if isinstance(error, DLPluginsError):
                raise
            return np.asarray([_as_array(item) for item in data])  # It may hold such tensors.
    data = _exportable(data)
    if is_on_gpu(data):
        return np.from_dlpack(data, device="cpu")
    by_dlpack = hasattr(data, "__dlpack__") and not hasattr(data, "__array__")
    return np.from_dlpack(data) if by_dlpack else np.asarray(data)


def _is_mixed_table(data: Any) -> bool:
    """Whether it is a DataFrame that NumPy might turn into a Python object for every entry."""
    if not hasattr(data, "iloc") or data.ndim != 2:
        return False
    kinds = {dtype.kind if isinstance(dtype, np.dtype) else "O" for dtype in data.dtypes}
    return not (kinds <= set("fiu") or kinds == {"b"})


def _joined_columns(table: Any) -> Array:
    """In the dtype that NumPy promotes the columns' own to, so booleans widen nothing."""
    columns = [_numbers_in(column, name) for name, column in table.items()]
    joined = np.empty(table.shape, np.result_type(*{column.dtype for column in columns}))
    for start in range(0, len(joined), _ROWS_IN_CACHE):
        rows = slice(start, start + _ROWS_IN_CACHE)
        for at, column in enumerate(columns):
            joined[rows, at] = column[rows]
    return joined


def _numbers_in(column: Any, name: object) -> Array:
    holder = f"DataFrame's column {name!r}"
    # A nullable column would give NaN for what it lacks.
    if hasattr(column.dtype, "numpy_dtype") and column.hasnans:
        row = column.isna().argmax()
        raise DTypeError(f"Expected real numbers, but the {holder} has no value in row {row}.")
    array = np.asarray(column)
    return array if is_numeric(array.dtype) else _numbers_from(array, holder)


def _numbers_from(array: Array, holder: str) -> Array:
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):  # Such as JAX's bfloat16.
        return array.astype(np.float32)
    if array.dtype.kind != "O":
        kind = "text" if array.dtype.kind in "UST" else array.dtype.name
        place = f", in a {holder}." if array.ndim else ""
        raise DTypeError(f"Expected real numbers, but got {kind}{place}")
    if not all(issubclass(kind, _NUMBERS) for kind in set(map(type, array.flat))):
        at, item = next(pair for pair in np.ndenumerate(array) if not isinstance(pair[1], _NUMBERS))
        fault = f"the {holder} holds {item!r} at {list(at)}" if at else f"got {item!r}"
        raise DTypeError(f"Expected real numbers, but {fault}.")
    numbers = np.array(array.tolist()).reshape(array.shape)
    return numbers if numbers.dtype.kind != "O" else _widest(numbers)


def _widest(numbers: Array) -> Array:
    has_complex = any(isinstance(each, complex | np.complexfloating) for each in numbers.flat)
    return numbers.astype(np.complex128 if has_complex else np.float64)


def copy_out(value: object) -> Array:
    """A copy that is the caller's to keep: an array, or a NumPy scalar if it has no axes."""
    array = value.copy() if type(value) is np.ndarray else np.array(value, order="C")
    return array if array.ndim else array[()]


def read_only(value: T) -> T:
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    return value


def aligned_empty(shape: Shape, dtype: DType, allocate: Callable[..., Array] = np.empty) -> Array:
    """Storage that starts on a cache line.

    Large arrays start at different places in a page, so that a kernel which walks several
    of them in step does not put them all in one cache set.
    """
    size = math.prod(shape) * dtype.itemsize
    if size <= dtype.itemsize and not dtype.names:
        return allocate(shape, dtype)
    period = _PAGE if size > 4 * _PAGE else CACHE_LINE
    raw = allocate(size + period, np.uint8)
    start = (next(_allocations) * 9 * CACHE_LINE - raw.ctypes.data) % period
    return raw[start : start + size].view(dtype).reshape(shape)


def has_set_bits(value: object) -> bool:
    """False only for a large array of zeros, such as a weight that waits to be loaded.

    That takes no memory for as long as nothing is copied into its pages.
    """
    if type(value) is not np.ndarray or value.nbytes <= 16 * _PAGE or not value.flags.c_contiguous:
        return True
    content = value.reshape(-1).view(np.uint8)
    return bool(content[:_PAGE].max() or content.max())


def size_class(nbytes: int) -> int:
    """A size, rounded up by at most a quarter, so that like sizes can share an arena."""
    grain = max(1 << 16, 1 << max(nbytes.bit_length() - 3, 0))
    return -(-nbytes // grain) * grain
