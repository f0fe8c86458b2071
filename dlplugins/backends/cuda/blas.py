"""cuBLAS, called directly: CuPy refuses to call it while a stream is being captured."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_float, c_int64, c_size_t, c_void_p
from typing import Protocol

from dlplugins.backends.cuda.products import Gemm
from dlplugins.core.errors import DeviceError

_WORKSPACE_BYTES = 32 << 20
_ALLOCATION_FAILED, _ANY_ALGORITHM = 3, -1
# By the size of an element: 1 and 0 in its C type, its `cudaDataType`, and its `cublasComputeType_t`.
_TYPES = {4: (c_float(1), c_float(0), 0, 68), 8: (c_double(1), c_double(0), 1, 70)}
_COMPUTE_TF32 = 77


class Handle(Protocol):
    """CuPy's memory or stream. Its address is valid for as long as it lives."""

    ptr: int


class Blas:
    def __init__(self, path: str, allocate: Callable[[int], Handle]) -> None:
        self._library = ctypes.CDLL(path)
        self._library.cublasGetStatusString.restype = ctypes.c_char_p
        # With none of its own, every graph would allocate one.
        self._workspace = allocate(_WORKSPACE_BYTES)
        self._handle = c_void_p()
        self._call("cublasCreate_v2", byref(self._handle))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            if status == _ALLOCATION_FAILED:
                raise MemoryError("The GPU has too little memory for cuBLAS. Nothing was changed.")
            reason = self._library.cublasGetStatusString(status).decode()
            raise DeviceError(f"The GPU failed in {name}: {reason}.")

    def multiply(self, gemm: Gemm, addresses: Sequence[int], tf32: bool, stream: Handle) -> None:
        """Puts a product in the stream. `addresses` are those of its buffers."""
        size, handle = gemm.out.buffer.dtype.itemsize, self._handle
        one, zero, kind, precision = _TYPES[size]
        is_batched = gemm.batch > 1
        left, right, out = (
            [c_void_p(at + x.offset * size), kind, x.lead] + [c_int64(x.batch_stride)] * is_batched
            for x, at in zip((gemm.left, gemm.right, gemm.out), addresses, strict=True)
        )
        self._call("cublasSetStream_v2", handle, c_void_p(stream.ptr))
        # Setting the stream forgets the workspace.
        workspace = c_void_p(self._workspace.ptr), c_size_t(_WORKSPACE_BYTES)
        self._call("cublasSetWorkspace_v2", handle, *workspace)
        self._call(
            "cublasGemmStridedBatchedEx" if is_batched else "cublasGemmEx",
            handle,
            *(int(gemm.left.is_transposed), int(gemm.right.is_transposed)),
            *(gemm.rows, gemm.columns, gemm.depth),
            *(byref(one), *left, *right, byref(zero), *out),
            *[gemm.batch] * is_batched,
            _COMPUTE_TF32 if tf32 and size == 4 else precision,
            _ANY_ALGORITHM,
        )
