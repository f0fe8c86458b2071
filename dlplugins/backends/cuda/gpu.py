"""The GPU itself, through CuPy: memory, streams, modules and graphs."""

from collections.abc import Callable, Iterable
from functools import cache, cached_property
from types import EllipsisType
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dlplugins.backends.cuda.blas import Blas, Handle
from dlplugins.backends.cuda.ptx import OLDEST_CAPABILITY
from dlplugins.backends.cuda.target import Target
from dlplugins.core.errors import DeviceError, DTypeError
from dlplugins.core.extras import import_extra
from dlplugins.graph.arrays import Array, GpuArray, is_on_gpu, size_class, snapshot
from dlplugins.graph.spec import PYTHON_NUMBERS, DType, Shape, Spec, spec_of

_ON_HOST = frozenset([np.ndarray, *PYTHON_NUMBERS])
_PACKAGES = '"cupy-cuda13x[ctk]" nvidia-nvvm'
_Found = TypeVar("_Found")


class Stream(Handle, Protocol):
    def synchronize(self) -> None: ...


# Puts work in a stream.
Action = Callable[[Stream], object]


class Gpu:
    """The first GPU that CUDA shows. A `with` block selects it, and names its errors.

    Work goes in CuPy's current stream, and has ended by the time that it returns to its caller.
    """

    def __init__(self) -> None:
        self.cupy = import_extra("cupy", "`Cuda`", _PACKAGES)
        self._paths = import_extra("cuda.pathfinder", "`Cuda`", _PACKAGES)
        self._cuda = cuda = self.cupy.cuda
        self._errors = cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError
        try:
            found = cuda.runtime.getDeviceProperties(0)
        except self._errors as error:
            raise DeviceError(f"`Cuda` found no NVIDIA GPU that it can use: {error}") from None
        name, major, minor = found["name"].decode(), found["major"], found["minor"]
        self.target = Target(name, 10 * major + minor, found["multiProcessorCount"])
        if self.target.capability < OLDEST_CAPABILITY:
            raise DeviceError(
                f"The {name} has compute capability {major}.{minor}, and `Cuda` needs "
                f"{OLDEST_CAPABILITY / 10} or more."
            )
        self._device = cuda.Device(0)
        self.stream: Callable[[], Stream] = cuda.get_current_stream
        self.spare_arena: DeviceArray | None = None
        self.runs = 0
        """Until it changes, what was downloaded stays true."""

    def __enter__(self) -> None:
        try:
            self._device.__enter__()
        except self._errors as error:
            raise DeviceError(
                f"The GPU cannot be reached: {error}. A forked process cannot use its parent's, "
                'so start workers by "spawn".'
            ) from error

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._device.__exit__()
        if isinstance(error, self._errors):
            raise DeviceError(f"The GPU failed: {error}") from error

    @cached_property
    def blas(self) -> Blas:
        library = self._found("cuBLAS", self._paths.load_nvidia_dynamic_lib, "cublas")
        return Blas(library.abs_path, self.allocate)

    def libdevice(self) -> str:
        return str(self._found("libdevice", self._paths.find_bitcode_lib, "device"))

    def _found(self, what: str, find: Callable[[str], _Found], name: str) -> _Found:
        try:
            return find(name)
        except RuntimeError as error:
            raise DeviceError(
                f"`Cuda` needs NVIDIA's {what}: `pip install {_PACKAGES}`."
            ) from error

    def allocate(self, nbytes: int) -> Handle:
        try:
            memory: Handle = self._cuda.alloc(nbytes)
        except self._cuda.memory.OutOfMemoryError:
            if self.spare_arena:  # It may be sized for a model that has gone.
                self.spare_arena = None
                return self.allocate(nbytes)
            free, total = self._cuda.runtime.memGetInfo()
            raise MemoryError(
                f"The GPU has too little memory: {nbytes:,} more bytes are needed, and {free:,} of "
                f"{total:,} are free. Nothing was changed."
            ) from None
        return memory

    def take_arena(self, nbytes: int) -> "DeviceArray":
        """Room for temporaries. A run leaves it as `spare_arena`, for the next to take."""
        arena, self.spare_arena = self.spare_arena, None
        if arena is None or arena.nbytes < nbytes:
            del arena  # First, so that its room can be used again.
            return DeviceArray(self, (size_class(nbytes),), np.dtype(np.uint8))
        return arena

    def allocate_pinned(self, nbytes: int) -> Array:
        """Bytes in the host's memory, which kernels reach at the same address."""
        return np.frombuffer(self._cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Copies between any two kinds of memory."""
        runtime, stream = self._cuda.runtime, self.stream()
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream.ptr)
        stream.synchronize()

    def upload(self, address: int, value: ArrayLike, shape: Shape, dtype: DType) -> None:
        array = np.ascontiguousarray(np.broadcast_to(value, shape), dtype)
        self.copy(address, array.ctypes.data, array.nbytes)

    def download(self, address: int, shape: Shape, dtype: DType) -> Array:
        array = np.empty(shape, dtype)
        self.copy(array.ctypes.data, address, array.nbytes)
        return array

    def borrowed(self, data: Any) -> tuple[int | None, Any]:
        """An array's address on this GPU, in C order, and what keeps that alive.

        For an array that lies anywhere else, None and its values.
        """
        if type(data) is not self.cupy.ndarray:
            if type(data) in _ON_HOST:
                return None, data
            if type(data) is DeviceArray:
                return data.address, data
            if not is_on_gpu(data) or data.__dlpack_device__()[1]:
                return None, snapshot(data)
            try:
                data = self.cupy.from_dlpack(data)
            except (TypeError, BufferError) as error:
                raise DTypeError(f"CuPy cannot read this {type(data).__name__}: {error}") from None
        memory = data.data
        if memory.device_id or memory.ptr % data.itemsize or data.dtype.kind not in "fiub":
            return None, snapshot(data)
        return (memory.ptr, data) if data.flags.c_contiguous else self.borrowed(data.copy())

    def copy_of(self, data: object) -> Any:
        with self:
            address, array = self.borrowed(data)
            if address is None or not (array.ndim and array.size):
                return snapshot(array)
            copy = DeviceArray(self, array.shape, array.dtype)
            self.copy(copy.address, address, copy.nbytes)
        return copy

    def holding(self, value: Any) -> "DeviceArray":
        array = DeviceArray(self, *spec_of(value)[:2])
        array[...] = value
        return array

    def load(self, ptx: str, names: Iterable[str]) -> list[Callable[..., None]]:
        module = self._cuda.Module()
        module.load(ptx.encode())
        return list(map(module.get_function, names))

    def captured(self, actions: Iterable[Action]) -> Action:
        """A graph that does them all in one launch."""
        stream = self._cuda.Stream(non_blocking=True)
        stream.begin_capture()
        try:
            for action in actions:
                action(stream)
        finally:
            graph = stream.end_capture()
        launch: Action = graph.launch
        return launch


@cache
def gpu() -> Gpu:
    opened = Gpu()
    GpuArray.copy_of = opened.copy_of
    return opened


class DeviceArray(GpuArray):
    """One of a cell's buffers, an input of a graph, or an arena."""

    def __init__(self, device: Gpu, shape: Shape, dtype: DType) -> None:
        self._gpu, self.spec = device, Spec(shape, dtype)
        self.nbytes = self.spec.size * dtype.itemsize
        with device:
            self._memory = device.allocate(self.nbytes)
        self.address: int = self._memory.ptr
        self._seen: tuple[int, Array] | None = None

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        seen, runs = self._seen, self._gpu.runs
        if seen is None or seen[0] != runs:
            with self._gpu:
                seen = self._seen = runs, self._gpu.download(self.address, *self.spec[:2])
        return np.array(seen[1], dtype, copy=copy)

    def __reduce__(self) -> tuple[Callable[..., Array], tuple[Array]]:
        return np.array, (np.asarray(self),)

    def item(self) -> float:
        number: float = np.asarray(self).item()
        return number

    def __setitem__(self, everything: EllipsisType, value: ArrayLike) -> None:
        self._seen = None
        with self._gpu:
            self._gpu.upload(self.address, value, *self.spec[:2])
