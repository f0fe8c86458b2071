"""The native machine, from a program to an executable."""

import ctypes
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from dlplugins.graph.arrays import aligned_empty
from dlplugins.graph.program import Program
from dlplugins.machines.cpu.jit import MachineCode
from dlplugins.machines.cpu.launcher import ENTRY, emit_plan
from dlplugins.machines.cpu.pool import launch_address
from dlplugins.machines.cpu.schedule import schedule
from dlplugins.machines.cpu.target import Target, host
from dlplugins.machines.fusion import fuse
from dlplugins.machines.lowering import lower
from dlplugins.machines.plan import Memory, kernels_of
from dlplugins.machines.simplify import simplify

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object)

# Only one executable runs at a time, so those of about the same size share their temporaries.
_arenas: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()


class Plan:
    """A program as scheduled kernels over planned memory."""

    def __init__(self, program: Program, target: Target) -> None:
        self.arguments, stages = lower(simplify(program))
        self.stages = fuse(stages)
        self.steps = schedule(self.stages, target)
        self.kernels = list(kernels_of(self.steps))
        self.memory = Memory(self.steps)
        self.nbytes = self.memory.arena_bytes + self.memory.scratch_bytes * target.threads
        buffers = (buffer for kernel in self.kernels for buffer in kernel.buffers())
        self.constants = {buffer: buffer.data for buffer in buffers if buffer.data is not None}

    def ir(self) -> str:
        addresses = {buffer: data.ctypes.data for buffer, data in self.constants.items()}
        return emit_plan(self.arguments, self.steps, self.memory, addresses)


class Executable:
    """`run` takes a tuple of C-ordered arrays, the inputs and then the outputs, with exactly the
    program's specs. It returns 0 unless a check failed. The caller holds the lock on cells.
    """

    def __init__(self, program: Program, target: Target | None = None) -> None:
        target = target or host()
        plan = Plan(program, target)
        size = _size_class(plan.nbytes)
        arena = _arenas.get(size)
        if arena is None:
            arena = _arenas[size] = aligned_empty((size,), np.dtype(np.uint8))
        code = MachineCode(plan.ir(), target)
        self._kept_alive = (code, arena, list(plan.constants.values()))
        launch = launch_address() if any(kernel.parallel for kernel in plan.kernels) else None
        self.run = partial(
            _SIGNATURE(code.address(ENTRY)),
            ctypes.c_void_p(arena.ctypes.data),
            ctypes.c_void_p(launch),
        )


def _size_class(nbytes: int) -> int:
    """Rounds up by at most a quarter."""
    step = max(1 << 16, 1 << max(nbytes.bit_length() - 3, 0))
    return -(-nbytes // step) * step
