"""What tests on a GPU share."""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from unittest import mock

from dlplugins import DeviceError, MissingExtraError
from dlplugins.backends.cuda import levels, schedule, split_reductions, transfers
from dlplugins.backends.cuda.backend import CudaBackend
from dlplugins.backends.cuda.gpu import Gpu, gpu
from dlplugins.backends.cuda.workspace import Workspace
from dlplugins.plugins.runtime import Runtime

SANITIZED = bool(os.environ.get("DLPLUGINS_SANITIZED"))
POISON = 0xFF  # NaN in any floating-point type.


@cache
def why_no_gpu():
    try:
        gpu()
    except (DeviceError, MissingExtraError) as error:
        return str(error)
    return None


@contextmanager
def cuda_everywhere():
    """So that tests written for any machine run on this one."""
    with (
        mock.patch.object(Runtime, "_new_backend", lambda hp: CudaBackend(lambda: hp.tf32)),
        mock.patch.object(Runtime, "tf32", False, create=True),
        exact_memory() if SANITIZED else nullcontext(),
    ):
        yield


@contextmanager
def exact_memory():
    """Each buffer is poisoned, and allocated alone, so that compute-sanitizer knows its ends."""

    def allocate(self, nbytes):
        memory = self.cupy.cuda.Memory(nbytes)
        if nbytes:
            self.cupy.cuda.runtime.memset(memory.ptr, POISON, nbytes)
        return memory

    def addresses(self, arena):
        if not hasattr(self, "apart"):
            self.apart = {b: allocate(self._gpu, b.nbytes) for b in self._plan.memory.offsets}
        return self._fixed | {buffer: memory.ptr for buffer, memory in self.apart.items()}

    with (
        mock.patch.object(Gpu, "allocate", allocate),
        mock.patch.object(Workspace, "addresses", addresses),
    ):
        yield


def varied_target(target, rng):
    """Smaller GPUs and other trade-offs, so that small graphs meet every kind of schedule."""
    choices = {
        "processors": [2, 7],
        "threads": [64, 128],
        "small": [0, 800, 10**9],
        "launch": [0, 10**9],
        "in_flight": [4, 16],
        "library_from": [0],
    }
    return target._replace(
        **{name: int(rng.choice(each)) for name, each in choices.items() if rng.random() < 0.4}
    )


def lowered_limits():
    return [
        mock.patch.multiple(split_reductions, _LONGEST_UNSPLIT=16, _SHORTEST_PIECE=4),
        mock.patch.multiple(schedule, SCRATCH_BYTES=0, _FULL_KERNEL=3, _MOST_SHARED_FILLS=1),
        mock.patch.multiple(transfers, _LARGEST_FETCHED=200, _LARGEST_POSTED=200),
        mock.patch.multiple(levels, _SLIGHT=0, _MOST_LEVEL_BYTES=2000),
        mock.patch.multiple(transfers, _FETCHED_BY_A_BLOCK=50),
    ]


@contextmanager
def varied_gpu(rng):
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(gpu(), "target", varied_target(gpu().target, rng)))
        for patch in [*lowered_limits(), exact_memory()]:
            if rng.random() < 0.4:
                patches.enter_context(patch)
        yield
