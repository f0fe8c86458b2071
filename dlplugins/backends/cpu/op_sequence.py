"""Calls many small compiled programs, one after another, from one native loop."""

from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, c_char_p, c_int64, c_void_p
from functools import cache

import numpy as np

from dlplugins.backends.cpu.executable import Executable, Plan
from dlplugins.backends.cpu.jit import MachineCode
from dlplugins.backends.cpu.target import host
from dlplugins.backends.interface import COMPILING
from dlplugins.graph.arrays import Array, aligned_empty
from dlplugins.graph.program import Program

# A record is a program's entry point, the pool, and how many pointers it takes.
_IR = """
define i64 @walk(ptr %records, i64 %count, ptr %pointers, ptr %arena) {
entry:
  br label %next
next:
  %index = phi i64 [0, %entry], [%following, %call]
  %table = phi ptr [%pointers, %entry], [%rest, %call]
  %status = phi i64 [0, %entry], [%result, %call]
  %failed = icmp ne i64 %status, 0
  %finished = icmp eq i64 %index, %count
  %stop = or i1 %failed, %finished
  br i1 %stop, label %exit, label %call
call:
  %at = getelementptr {ptr, ptr, i64}, ptr %records, i64 %index
  %record = load {ptr, ptr, i64}, ptr %at, align 1
  %function = extractvalue {ptr, ptr, i64} %record, 0
  %launch = extractvalue {ptr, ptr, i64} %record, 1
  %taken = extractvalue {ptr, ptr, i64} %record, 2
  %result = call i64 %function(ptr %arena, ptr %launch, ptr %table)
  %rest = getelementptr ptr, ptr %table, i64 %taken
  %following = add i64 %index, 1
  br label %next
exit:
  ret i64 %status
}
"""


class SequencedProgram:
    """A program that takes bare pointers. An output may be the input that it only adds to."""

    def __init__(self, program: Program) -> None:
        plan = Plan(program, takes_pointers=True)
        self.calls_python = bool(plan.callbacks)
        self._executable = code = Executable(plan)
        self.nbytes = code.nbytes
        self.record = np.array([code.entry, code.launch, len(plan.arguments)], np.uintp).tobytes()


@cache
def _walker() -> tuple[Callable[[bytes, int, bytes, int], int], MachineCode]:
    with COMPILING:
        code = MachineCode(_IR, host())
    signature = CFUNCTYPE(c_int64, c_char_p, c_int64, c_char_p, c_void_p)
    return signature(code.address("walk")), code


def run_sequence(sequence: Sequence[SequencedProgram], pointers: Array) -> int:
    """Each takes its share of `pointers` in turn. Returns 0 unless a check failed."""
    arena = aligned_empty((max(each.nbytes for each in set(sequence)),), np.dtype(np.uint8))
    records = b"".join([each.record for each in sequence])
    return _walker()[0](records, len(sequence), pointers.tobytes(), arena.ctypes.data)
