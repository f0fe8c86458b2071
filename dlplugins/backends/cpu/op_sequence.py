"""Calls many small compiled programs, one after another, from one native loop."""

from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char_p, c_int64, c_void_p
from dataclasses import dataclass
from functools import cache

import numpy as np

from dlplugins.backends.cpu.executable import Executable, compiled
from dlplugins.backends.cpu.jit import MachineCode, support_code
from dlplugins.backends.cpu.target import host
from dlplugins.backends.interface import COMPILING, Cached, SizeTable
from dlplugins.graph.arrays import CACHE_LINE, Array
from dlplugins.graph.program import Program
from dlplugins.graph.sizes import ShapeEnv

# A record is a program's entry point, the pool, how many pointers it takes, and its table of sizes.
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
  %at = getelementptr {ptr, ptr, i64, ptr}, ptr %records, i64 %index
  %record = load {ptr, ptr, i64, ptr}, ptr %at, align 1
  %function = extractvalue {ptr, ptr, i64, ptr} %record, 0
  %launch = extractvalue {ptr, ptr, i64, ptr} %record, 1
  %taken = extractvalue {ptr, ptr, i64, ptr} %record, 2
  %sizes = extractvalue {ptr, ptr, i64, ptr} %record, 3
  %result = call i64 %function(ptr %arena, ptr %launch, ptr %table, ptr %sizes)
  %rest = getelementptr ptr, ptr %table, i64 %taken
  %following = add i64 %index, 1
  br label %next
exit:
  ret i64 %status
}

define void @addresses(ptr %items, i64 %count, i64 %data_at, ptr %out) {
entry:
  br label %next
next:
  %index = phi i64 [0, %entry], [%following, %next]
  %item = getelementptr ptr, ptr %items, i64 %index
  %array = load ptr, ptr %item
  %field = getelementptr i8, ptr %array, i64 %data_at
  %data = load ptr, ptr %field
  %slot = getelementptr ptr, ptr %out, i64 %index
  store ptr %data, ptr %slot
  %following = add i64 %index, 1
  %finished = icmp eq i64 %following, %count
  br i1 %finished, label %exit, label %next
exit:
  ret void
}
"""


class SequencedProgram:
    """A program that takes bare pointers. An output may be the input that it only adds to."""

    def __init__(self, program: Program, env: ShapeEnv | None, cached: Cached[Executable]) -> None:
        self._executable = code = compiled(program, env, cached, takes_pointers=True)
        self.calls_python, self._varies = code.calls_python, env is not None
        self._pointers = len(program.input_slots) + len(program.outputs)

    def entry(self, values: Sequence[int]) -> "Entry | None":
        """For those values of its variables, if it serves them."""
        code = self._executable
        sizes = code.size_table(values) if self._varies else SizeTable(np.empty(0), code.nbytes, 0)
        if sizes is None:
            return None
        record = np.array(
            [code.entry, code.launch, self._pointers, sizes.table.ctypes.data], np.uintp
        )
        return Entry(record.tobytes(), sizes.nbytes, (code, sizes))


@dataclass(eq=False, slots=True)
class Entry:
    """One call in a sequence."""

    record: bytes
    nbytes: int
    kept_alive: object


@cache
def _support() -> tuple[Callable[..., int], Callable[..., None], MachineCode]:
    with COMPILING:
        code = MachineCode([support_code(_IR)], host())
    walk = CFUNCTYPE(c_int64, c_char_p, c_int64, c_char_p, c_void_p)(code.address("walk"))
    addresses = PYFUNCTYPE(None, c_void_p, c_int64, c_int64, c_void_p)(code.address("addresses"))
    return walk, addresses, code


def data_addresses(arrays: tuple[Array, ...]) -> Array:
    """Of one or more. Asking NumPy for each takes longer than a small kernel does."""
    found = (c_void_p * len(arrays))()
    _support()[1](id(arrays) + tuple.__basicsize__, len(arrays), object.__basicsize__, found)
    return np.frombuffer(bytes(found), np.uintp)


def run_sequence(sequence: Sequence[Entry], pointers: Array) -> int:
    """Each takes its share of `pointers` in turn. Returns 0 unless a check failed."""
    arena = np.empty(max([each.nbytes for each in set(sequence)]) + CACHE_LINE, np.uint8)
    start = int(data_addresses((arena,))[0])
    records = b"".join([each.record for each in sequence])
    return _support()[0](records, len(sequence), pointers.tobytes(), start + -start % CACHE_LINE)
