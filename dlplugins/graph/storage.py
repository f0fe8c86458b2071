"""Frozen weights in fewer bits than float32.

A cell holds one as a NumPy record whose fields are arrays: the values, and any scales. So its
storage is part of its dtype, and is committed, undone and copied as any other value is.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any, Literal

import numpy as np

from dlplugins.core.errors import NonFiniteError
from dlplugins.graph.arrays import Array, has_set_bits
from dlplugins.graph.op_types import Primitive
from dlplugins.graph.spec import FLOAT32, DType, Shape, Spec, Value

Storage = Literal["bfloat16", "int8", "int8 table"]
LARGEST_INT8 = 127

SCALES = ("row_scales", "column_scales")
OFFSETS = ("row_offsets", "column_offsets")
"""A value is its entry times each of the scales, plus the product of the offsets."""
_STRIP = 1 << 16
"""In elements: as much as is converted at once, so that no temporary is large."""
_EXACT, _NEARLY_EXACT, _OTHER_LEVELS = 1e-4, 0.2, 1.06
"""Values that are spread evenly have a mean error of 0.25."""
_Strips = Callable[[], Iterator[tuple[slice, Array]]]


def is_bfloat16(dtype: object) -> bool:
    """That of `ml_dtypes`, which takes longer to import than a small job does to run."""
    return isinstance(dtype, np.dtype) and dtype.kind == "V" and dtype.name == "bfloat16"


def nearest_bfloat16(x: Array) -> Array:
    """As float32, with ties to even."""
    x = np.asarray(x, FLOAT32)
    bits = np.right_shift(x.view(np.uint32), 16, out=np.empty_like(x, np.uint32))
    bits &= 1
    bits += 0x7FFF
    bits += x.view(np.uint32)
    bits &= 0xFFFF0000
    np.copyto(bits.view(FLOAT32), np.nan, where=np.isnan(x))
    return bits.view(FLOAT32)


def bfloat16_bits(x: Array) -> Array:
    """The upper halves of the nearest."""
    return np.asarray(nearest_bfloat16(x).view(np.uint32) >> 16, np.uint16)


def from_bfloat16_bits(bits: Array) -> Array:
    whole = np.array(bits, np.uint32)
    return np.left_shift(whole, 16, out=whole).view(FLOAT32)


def record_dtype(fields: Mapping[str, tuple[DType, Shape]]) -> DType:
    """The values come last, so that all is aligned. Their field is named for their type."""
    names = sorted(fields, key=lambda name: (name not in SCALES + OFFSETS, name))
    return np.dtype([(name, *fields[name]) for name in names])


def fits_record(storage: Storage, spec: Spec) -> bool:
    """NumPy's must be under 2 GiB, with any scales."""
    nbytes = 2 * spec.size if storage == "bfloat16" else spec.size + 8 * sum(spec.shape)
    return 0 < nbytes < 1 << 31


def fields_of(dtype: DType) -> dict[str, tuple[Spec, int]]:
    """The spec of each, and the byte at which it starts."""
    fields = (dtype.fields or {}).items()
    return {name: (Spec(each.shape, each.base), start) for name, (each, start, *_) in fields}


def unpacked_spec(spec: Spec) -> Spec:
    return Spec(spec.dtype[-1].shape, FLOAT32) if spec.dtype.names else spec


def _unpack(record: Array) -> Array:
    names = fields_of(record.dtype)
    if "bfloat16" in names:
        return from_bfloat16_bits(record["bfloat16"])
    out = record["int8"].astype(FLOAT32)
    for name in filter(names.__contains__, SCALES):
        out *= record[name]
    for rows in _strips(out.shape) if OFFSETS[0] in names else ():
        out[rows] += record["row_offsets"][rows] * record["column_offsets"]
    return out


unpack = Primitive("unpack", _unpack, unpacked_spec)


def unpacked(value: Value) -> Value:
    """What a weight's cell holds, as the numbers that it stands for."""
    return unpack(value) if getattr(value, "dtype", FLOAT32).names else value


def _strips(shape: Shape) -> Iterator[slice]:
    step = max(_STRIP // max(math.prod(shape[1:]), 1), 1)
    return (slice(at, min(at + step, shape[0])) for at in range(0, shape[0], step))


def pack(storage: Storage, source: Any) -> Array:
    """Of an array, or of a tensor in a file that has `read_rows`, and so need never be held whole."""
    own, fill = _FORMATS[storage]
    entry: DType = np.dtype("<u2" if storage == "bfloat16" else "i1")
    fields = {storage.split()[0]: (entry, source.shape)}
    for name in own:
        shape = (source.shape[0], 1) if name.startswith("row") else (1, source.shape[1])
        fields[name] = np.dtype("<f4"), shape
    record, read = np.zeros((), record_dtype(fields)), getattr(source, "read_rows", None)

    def strips() -> Iterator[tuple[slice, Array]]:
        for rows in _strips(source.shape):
            yield rows, np.asarray(read(rows) if read else source[rows], FLOAT32)

    if has_set_bits(source):
        fill(record, strips)
    return record


def _as_bfloat16(record: Array, strips: _Strips) -> None:
    for rows, values in strips():
        record["bfloat16"][rows] = bfloat16_bits(values)


def _as_int8(record: Array, strips: _Strips) -> None:
    """Each column, which makes one output, has a scale."""
    largest = reduce(np.maximum, (abs(values).max(0) for _, values in strips()))
    record["column_scales"] = _finite(largest) / LARGEST_INT8
    # What was int8 before and has changed a little, as by a merged adapter, would round back to
    # what it was. On other levels, the change survives as any part of a weight does.
    if _EXACT < _fill_int8(record, strips) < _NEARLY_EXACT:
        record["column_scales"] *= _OTHER_LEVELS
        _fill_int8(record, strips)


def _fill_int8(record: Array, strips: _Strips) -> float:
    """Gives the mean error, in steps."""
    steps, error = _nonzero(record["column_scales"]), 0.0
    for rows, values in strips():
        whole = record["int8"][rows] = np.rint(exact := values / steps)
        error += float(abs(exact - whole).sum())
    return error / int(record["int8"].size)


def _as_int8_table(record: Array, strips: _Strips) -> None:
    """What the rows have in common is set apart, and columns and rows both have scales.

    A few columns of a language model's table are nearly constant, and meet huge activations in
    its head. Scales for the rows alone would leave those columns no precision.
    """
    count = len(record["int8"])
    record["column_offsets"] = _finite(sum(x.sum(0, np.float64) for _, x in strips()) / count)

    def centred() -> Iterator[tuple[slice, Array]]:
        for rows, values in strips():
            shares = record["row_offsets"][rows] = values.any(1, keepdims=True)  # Zeros stay so.
            yield rows, values - shares * record["column_offsets"]

    squares = sum(np.square(values, dtype=np.float64).sum(0) for _, values in centred())
    record["column_scales"] = np.sqrt(squares / count)
    for rows, values in centred():
        even = values / _nonzero(record["column_scales"])
        scales = record["row_scales"][rows] = abs(even).max(1, keepdims=True) / LARGEST_INT8
        record["int8"][rows] = np.rint(even / _nonzero(scales))


def _nonzero(scales: Array) -> Array:
    return np.where(scales == 0, 1, scales)


def _finite(summary: Any) -> Array:
    if not np.isfinite(summary).all():
        raise NonFiniteError("A weight that holds NaN or infinity cannot be stored as int8.")
    return np.asarray(summary)


_FORMATS: dict[Storage, tuple[tuple[str, ...], Callable[[Array, _Strips], None]]] = {
    "bfloat16": ((), _as_bfloat16),
    "int8": (("column_scales",), _as_int8),
    "int8 table": (SCALES + OFFSETS, _as_int8_table),
}


def storage_of(dtype: DType) -> Storage | None:
    names = fields_of(dtype)
    if "int8" in names:
        return "int8 table" if OFFSETS[0] in names else "int8"
    return "bfloat16" if names else None
