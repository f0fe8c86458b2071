"""Frozen weights in a checkpoint, in as few bits as the model holds them."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import FLOAT32, Spec
from dlplugins.graph.storage import (
    OFFSETS,
    SCALES,
    fields_of,
    fits_record,
    from_bfloat16_bits,
    record_dtype,
    unpack,
    unpacked_spec,
)
from dlplugins.training.deferred import LazyTensor, Shelf, Tensor


class PackedTensor(LazyTensor):
    """It reads as float32. Whatever can keep it small takes its `record` instead."""

    def __init__(self, record: Tensor) -> None:
        shape, dtype, _ = unpacked_spec(Spec((), record.dtype))
        super().__init__(shape, dtype, lambda: unpack(np.asarray(record)), is_fresh=True)
        self.record = record

    @property
    def is_bfloat16(self) -> bool:
        return self.record.dtype.names == ("bfloat16",)

    def __reduce__(self) -> tuple[object, ...]:
        return PackedTensor, (np.asarray(self.record),)


def bfloat16_tensor(shape: tuple[int, ...], read_bits: Callable[[], Array]) -> LazyTensor:
    if not fits_record("bfloat16", Spec(shape, FLOAT32)):
        return LazyTensor(shape, FLOAT32, lambda: from_bfloat16_bits(read_bits()), is_fresh=True)
    dtype = record_dtype({"bfloat16": (np.dtype("<u2"), shape)})

    def read() -> Array:
        return np.frombuffer(np.ascontiguousarray(read_bits()), dtype).reshape(())

    return PackedTensor(LazyTensor((), dtype, read))


def as_stored(tensor: Tensor) -> Tensor:
    return tensor.record if isinstance(tensor, PackedTensor) else tensor


def kept_packed(copy: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    return PackedTensor(copy(tensor.record)) if isinstance(tensor, PackedTensor) else copy(tensor)


def with_scales_apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An int8 weight keeps its name, and its scales and offsets get theirs after a `#`."""

    def field(record: Tensor, name: str) -> Array:
        return np.asarray(np.asarray(record)[name])

    apart = dict(tensors)
    for name, tensor in tensors.items():
        if isinstance(tensor, PackedTensor) and not tensor.is_bfloat16:
            for own, (spec, _) in fields_of(tensor.record.dtype).items():
                read = partial(field, tensor.record, own)
                apart[name if own == "int8" else f"{name}#{own}"] = LazyTensor(*spec[:2], read)
    return apart


def with_scales_joined(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def record(fields: Mapping[str, Tensor], dtype: np.dtype) -> Array:
        whole = np.empty((), dtype)
        for own, tensor in fields.items():
            whole[own] = tensor
        return whole

    joined = dict(tensors)
    for name in tensors:
        if others := [own for own in SCALES + OFFSETS if f"{name}#{own}" in tensors]:
            fields = {"int8": joined[name]} | {own: joined.pop(f"{name}#{own}") for own in others}
            dtype = record_dtype({own: (x.dtype, x.shape) for own, x in fields.items()})
            read = partial(record, fields, dtype)
            joined[name] = PackedTensor(LazyTensor((), dtype, read, is_fresh=True))
    return joined


def shelved(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    shelf = Shelf()
    return {name: kept_packed(shelf.put, tensor) for name, tensor in tensors.items()}
