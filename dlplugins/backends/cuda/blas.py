"""cuBLAS, called directly: CuPy refuses to call it while a stream is being captured."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_int64, c_size_t, c_void_p
from typing import Any

from dlplugins.backends.cuda.products import Product
from dlplugins.core.errors import DeviceError

_WORKSPACE_BYTES = 32 << 20
_ALLOCATION_FAILED, _ANY_ALGORITHM = 3, -1
# By the size of an element: its C type, its `cudaDataType`, and its `cublasComputeType_t`.
_TYPES: dict[int, tuple[Any, int, int]] = {4: (ctypes.c_float, 0, 68), 8: (ctypes.c_double, 1, 70)}
_COMPUTE_TF32 = 77


class Blas:
    def __init__(self, path: str, allocate: Callable[[int], Any]) -> None:
        self._library = ctypes.CDLL(path)
        self._library.cublasGetStatusString.restype = ctypes.c_char_p
        # With none of its own, every graph would allocate one.
        self._workspace = allocate(_WORKSPACE_BYTES)
        self._handle = c_void_p()
        self._call("cublasCreate_v2", byref(self._handle))

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            if status == _ALLOCATION_FAILED:
                raise MemoryError("The GPU has too little memory for cuBLAS. Nothing was changed.")
            reason = self._library.cublasGetStatusString(status).decode()
            raise DeviceError(f"The GPU failed in {name}: {reason}.")

    def multiply(self, product: Product, addresses: Sequence[int], tf32: bool, stream: Any) -> None:
        """`addresses` are those of its buffers."""
        size, handle = product.out.buffer.dtype.itemsize, self._handle
        number, kind, precision = _TYPES[size]
        is_batched = product.batch > 1
        left, right, out = (
            (
                c_void_p(address + each.offset * size),
                kind,
                each.lead,
                *[c_int64(each.batch_stride)] * is_batched,
            )
            for each, address in zip(product[:3], addresses, strict=True)
        )
        self._call("cublasSetStream_v2", handle, c_void_p(stream.ptr))
        # Setting the stream forgets the workspace.
        workspace = c_void_p(self._workspace.ptr), c_size_t(_WORKSPACE_BYTES)
        self._call("cublasSetWorkspace_v2", handle, *workspace)
        self._call(
            "cublasGemmStridedBatchedEx" if is_batched else "cublasGemmEx",
            handle,
            *(int(product.left.is_transposed), int(product.right.is_transposed)),
            *(product.rows, product.columns, product.depth),
            *(byref(number(1)), *left, *right, byref(number(0)), *out),
            *[product.batch] * is_batched,
            _COMPUTE_TF32 if tf32 and size == 4 else precision,
            _ANY_ALGORITHM,
        )
