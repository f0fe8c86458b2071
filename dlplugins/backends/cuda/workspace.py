"""The memory of one run in progress, and the moving of its arguments and results."""

from collections.abc import Sequence
from typing import NamedTuple

from dlplugins.backends.cuda.gpu import Gpu
from dlplugins.backends.cuda.plan import Plan
from dlplugins.compiler.loop_ir import STATUS, Buffer
from dlplugins.compiler.memory_plan import padded
from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import Spec


class _Fetch(NamedTuple):
    slot: int
    argument: int
    staging: Array
    """Where the host puts an argument that is not on the GPU."""
    staging_address: int
    itemsize: int


def _viewed(flat: Array, spec: Spec) -> Array:
    """The buffer of a complex value holds its parts."""
    return flat.view(spec.dtype).reshape(spec.shape)


class Workspace:
    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        self._gpu, self._plan, transfers = gpu, plan, plan.transfers
        mapped = [STATUS, transfers.table, *transfers.posted.values()]
        pinned = _pinned(gpu, mapped + transfers.origins)
        self._fixed = {buffer: pinned[buffer].ctypes.data for buffer in mapped}
        self._fixed |= dict.fromkeys(transfers.origins, 0)
        self.status, self._table = pinned[STATUS].data, pinned[transfers.table].data
        self._fetches = []
        for slot, (at, origin) in enumerate(zip(transfers.fetched, transfers.origins, strict=True)):
            staging, itemsize = (
                _viewed(pinned[origin], plan.argument_specs[at]),
                origin.dtype.itemsize,
            )
            self._fetches.append(_Fetch(slot, at, staging, staging.ctypes.data, itemsize))
        first = len(plan.argument_specs)
        self._posted = [
            (first + at, _viewed(pinned[buffer], plan.result_specs[at]))
            for at, buffer in transfers.posted.items()
        ]
        self._uploaded = list(transfers.uploaded.items())
        self._downloaded = [(first + at, buffer) for at, buffer in transfers.downloaded.items()]

    def addresses(self, arena: int) -> dict[Buffer, int]:
        offsets = self._plan.memory.offsets
        return self._fixed | {buffer: arena + offset for buffer, offset in offsets.items()}

    def take(self, arrays: Sequence[object], addresses: dict[Buffer, int]) -> list[object]:
        """Readies the arguments. Keep what it gives until the run has ended."""
        gpu, table, borrowed = self._gpu, self._table, []
        self.status[0] = 0
        for slot, at, staging, staged, itemsize in self._fetches:
            address, given = gpu.borrowed(arrays[at])
            if address is None:
                staging[...], address = given, staged
            table[slot] = address // itemsize
            borrowed.append(given)
        for at, buffer in self._uploaded:
            address, given = gpu.borrowed(arrays[at])
            if address is None:
                gpu.upload(
                    addresses[buffer], given, given.shape, self._plan.argument_specs[at].dtype
                )
            else:
                gpu.copy(addresses[buffer], address, buffer.nbytes)
        return borrowed

    def give(self, arrays: Sequence[Array], addresses: dict[Buffer, int]) -> None:
        """Fills the results, which follow the arguments."""
        for at, posted in self._posted:
            arrays[at][...] = posted
        for at, buffer in self._downloaded:
            self._gpu.copy(arrays[at].ctypes.data, addresses[buffer], buffer.nbytes)


def _pinned(gpu: Gpu, buffers: Sequence[Buffer]) -> dict[Buffer, Array]:
    memory, views, start = gpu.allocate_pinned(sum(padded(each.nbytes) for each in buffers)), {}, 0
    for buffer in buffers:
        views[buffer] = memory[start : start + buffer.nbytes].view(buffer.dtype)
        start += padded(buffer.nbytes)
    return views
