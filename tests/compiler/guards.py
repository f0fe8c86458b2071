"""Runs native code with each buffer against a page that faults, and its temporaries poisoned."""

import ctypes
import mmap
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np

from dlplugins.backends.cpu import executable as machine
from dlplugins.backends.cpu import plan as planning
from dlplugins.compiler.memory_plan import Memory
from dlplugins.graph.sizes import ceil_div, evaluator
from dlplugins.runtime import native_call as routine

PAGE = mmap.PAGESIZE
POISON = 0xFF  # NaN in any floating-point type.
SYSTEM = ctypes.CDLL("kernel32" if sys.platform == "win32" else None)


def forbid_page(address):
    start, size = ctypes.c_void_p(address), ctypes.c_size_t(PAGE)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.byref(ctypes.c_uint32())
        assert SYSTEM.VirtualProtect(start, size, no_access, before)
    else:
        assert SYSTEM.mprotect(start, size, 0) == 0


def whole_pages(nbytes):
    return ceil_div(nbytes, PAGE) * PAGE


def pages(nbytes, guards):
    memory = np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
    memory[:] = POISON
    for offset in guards:
        forbid_page(memory.ctypes.data + offset)
    return memory


def guarded_copy(array, at_end):
    room = whole_pages(array.nbytes)
    start = PAGE + (room - array.nbytes) * at_end
    memory = pages(room + 2 * PAGE, [0, PAGE + room])
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy


class SpacedMemory(Memory):
    """No two buffers share room, and a guard page lies between each and the next."""

    at_end = False

    def __init__(self, statements):
        self.guards = []
        super().__init__(statements)

    def _place(self, buffers, base):
        end, guards = whole_pages(base), []
        for buffer in buffers:
            room = whole_pages(buffer.nbytes)
            guards.append(end)
            self.offsets[buffer] = end + PAGE + (room - buffer.nbytes) * self.at_end
            end += PAGE + room
        self.guards.append([*guards, end])
        return end + PAGE


def guarded_executable(traced, at_end):
    with mock.patch.object(planning, "Memory", type("Spaced", (SpacedMemory,), {"at_end": at_end})):
        plan = planning.Plan(traced.program, env=traced.env, cells=traced.cells)
    memory, (shared, private) = plan.memory, plan.memory.guards
    starts = [memory.arena_bytes + n * memory.scratch_bytes for n in range(plan.target.threads)]
    guards = shared + [start + guard for start in starts for guard in private]
    artifact = plan.compiled()

    def placed(constant):
        return guarded_copy(np.frombuffer(constant, np.uint8), at_end)

    idle = machine._Arenas()
    with mock.patch.multiple(machine, _placed=placed, _Arenas=lambda: idle, _arenas={}):
        executable = machine.Executable(artifact, plan.callbacks)
    run, inputs = executable.run, len(traced.program.input_specs) + bool(traced.env)
    end = inputs + len(traced.program.outputs)
    in_place = {at + bool(traced.env): inputs + output for output, at in traced.cells.aliases}

    def run_guarded(arrays):
        size_of = evaluator(arrays[0].tolist() if traced.env else [])
        idle[:] = [machine._addressed(pages(size_of(plan.nbytes), map(size_of, guards)))]
        copies = [guarded_copy(np.asarray(array), at_end) for array in arrays[:end]]
        for output in copies[inputs:]:
            output.reshape(-1).view(np.uint8)[:] = POISON
        for at, output in in_place.items():
            copies[output] = copies[at]
        status = run((*copies, *arrays[end:]))
        for at in set(range(inputs)).difference(in_place):
            assert np.asarray(arrays[at]).tobytes() == copies[at].tobytes(), (
                "an input was written to"
            )
        for given, copy in zip(arrays[inputs:end], copies[inputs:], strict=True):
            given[...] = copy
        return status

    executable.run = run_guarded
    return executable


@contextmanager
def guard_pages(at_end):
    def compile_guarded(self):
        self.executable = guarded_executable(self.traced, at_end)

    with mock.patch.object(routine.NativeCall, "compile", compile_guarded):
        yield
