"""The memory of one run in progress, and the moving of its arguments and results."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import Value
from dlplugins.machines.cuda.gpu import Gpu
from dlplugins.machines.cuda.plan import Plan
from dlplugins.machines.kernel import STATUS, Buffer
from dlplugins.machines.plan import padded, size_class


class _Arena:
    def __init__(self, memory: Any) -> None:
        self.memory = memory


# Only one executable runs at a time, so those of about the same size share their temporaries.
_arenas: WeakValueDictionary[int, _Arena] = WeakValueDictionary()


class Workspace:
    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        self._gpu, self._plan, transfers = gpu, plan, plan.transfers
        self._kept_alive: list[object] = []
        self.addresses = dict.fromkeys(transfers.origins, 0) | self._temporaries()
        for buffer in (*transfers.uploaded.values(), *transfers.downloaded.values()):
            self.addresses[buffer] = self._allocated(buffer.nbytes)
        pinned = _pinned(
            gpu, [STATUS, transfers.table, *transfers.posted.values(), *transfers.origins]
        )
        for buffer in (STATUS, transfers.table, *transfers.posted.values()):
            self.addresses[buffer] = pinned[buffer].ctypes.data
        self.status, self._table = pinned[STATUS].data, pinned[transfers.table].data
        staged = [pinned[origin] for origin in transfers.origins]
        self._fetched = [
            (
                slot,
                at,
                array.reshape(plan.argument_specs[at].shape),
                array.ctypes.data,
                array.itemsize,
            )
            for slot, (at, array) in enumerate(zip(transfers.fetched, staged, strict=True))
        ]
        first = len(plan.argument_specs)
        self._posted = [
            (first + at, pinned[buffer].reshape(plan.result_specs[at].shape))
            for at, buffer in transfers.posted.items()
        ]
        self._uploaded = list(transfers.uploaded.items())
        self._downloaded = [(first + at, buffer) for at, buffer in transfers.downloaded.items()]

    def _allocated(self, nbytes: int) -> int:
        memory = self._gpu.allocate(nbytes)
        self._kept_alive.append(memory)
        return int(memory.ptr)

    def _temporaries(self) -> dict[Buffer, int]:
        memory, size = self._plan.memory, size_class(self._plan.memory.arena_bytes)
        # Python may run anything, another plan of this size included.
        arenas: Any = {} if self._plan.calls_python else _arenas
        arena = arenas[size] = arenas.get(size) or _Arena(self._gpu.allocate(size))
        self._kept_alive.append(arena)
        return {buffer: arena.memory.ptr + offset for buffer, offset in memory.offsets.items()}

    def take(self, arrays: Sequence[Value]) -> list[Any]:
        """Readies the arguments. Keep what it gives until the run has ended."""
        gpu, table, borrowed = self._gpu, self._table, []
        self.status[0] = 0
        for slot, at, staging, staged, itemsize in self._fetched:
            address, given = gpu.borrowed(arrays[at])
            if address is None:
                staging[...], address = given, staged
            table[slot] = address // itemsize
            borrowed.append(given)
        for at, buffer in self._uploaded:
            address, given = gpu.borrowed(arrays[at])
            if address is None:
                gpu.upload(self.addresses[buffer], given, given.shape, buffer.dtype)
            else:
                gpu.copy(self.addresses[buffer], address, buffer.nbytes)
        return borrowed

    def give(self, arrays: Sequence[Array]) -> None:
        """Fills the results, which follow the arguments."""
        for at, posted in self._posted:
            arrays[at][...] = posted
        for at, buffer in self._downloaded:
            self._gpu.copy(arrays[at].ctypes.data, self.addresses[buffer], buffer.nbytes)


def _pinned(gpu: Gpu, buffers: Sequence[Buffer]) -> dict[Buffer, Array]:
    memory, views, start = gpu.allocate_pinned(sum(padded(each.nbytes) for each in buffers)), {}, 0
    for buffer in buffers:
        views[buffer] = memory[start : start + buffer.nbytes].view(buffer.dtype)
        start += padded(buffer.nbytes)
    return views
