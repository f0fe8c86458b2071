"""Worker threads that live in native code: they spin briefly between kernels, then sleep.

Each thread has its own share of a kernel's tasks, so it meets the same data at every step, and
then takes from the others' shares. The caller works too, so a slow or absent worker never stalls
a step.
"""

import ctypes
import os
import sys
from functools import cache
from typing import Any, NamedTuple

from dlplugins.backends.cpu.arm import is_arm
from dlplugins.backends.cpu.jit import MachineCode, support_code
from dlplugins.backends.cpu.target import Target, host

_SPINS_BEFORE_SLEEP = 16384
_LINE_BYTES = 128
"""Apple's cache line. Intel's cores fetch theirs in pairs."""

# The shared state is one cache line for each of these, and from the last, one for each thread.
_LINES = ("epoch", "remaining", "function", "busy", "threads")
_JOB, _THREADS = map(_LINES.index, ("function", "threads"))
# A thread's line holds its share, as (end << 32) | next, whether it sleeps, and its lock.
_SHARE, _SLEEPS, _LOCK = 0, 8, 16

_IR = """
declare void @llvm.x86.sse2.pause()
declare void @llvm.aarch64.isb(i32)
@state = global [{size} x i8] zeroinitializer, align {line}
@acquire = global ptr null
@release = global ptr null
@yield = global ptr null

define internal ptr @line(i64 %thread, i64 %field) {{
  %start = mul i64 %thread, {line}
  %offset = add i64 %start, %field
  %at = getelementptr i8, ptr {threads_at}, i64 %offset
  ret ptr %at
}}

; Gives way now and then, in case the thread that is waited for needs this processor.
define internal void @wait(i64 %spins) {{
  {pause}
  %phase = and i64 %spins, 255
  %long = icmp eq i64 %phase, 255
  br i1 %long, label %yield, label %done
yield:
  %give_way = load ptr, ptr @yield
  call i32 %give_way()
  br label %done
done:
  ret void
}}

define internal void @work(i64 %me) {{
entry:
  br label %claim
claim:
  %visited = phi i64 [0, %entry], [%visited, %run], [%following, %move]
  %finished = phi i64 [0, %entry], [%more, %run], [%finished, %move]
  %turn = add i64 %me, %visited
  %owner = urem i64 %turn, {threads}
  %share = call ptr @line(i64 %owner, i64 {share})
  %ticket = atomicrmw add ptr %share, i64 1 acq_rel
  %task = and i64 %ticket, 4294967295
  %end = lshr i64 %ticket, 32
  %valid = icmp ult i64 %task, %end
  br i1 %valid, label %run, label %move
run:
  ; The job is read only after a claim, which keeps it from ending.
  %function = load volatile ptr, ptr {function_at}
  %table = load volatile ptr, ptr {table_at}
  {see_new_code}
  call void %function(ptr %table, i64 %task, i64 %me)
  %more = add i64 %finished, 1
  br label %claim
move:
  %following = add i64 %visited, 1
  %all = icmp eq i64 %following, {threads}
  br i1 %all, label %report, label %claim
report:
  atomicrmw sub ptr {remaining_at}, i64 %finished acq_rel
  ret void
}}

define void @worker(ptr %argument) {{
entry:
  %me = ptrtoint ptr %argument to i64
  %sleeps = call ptr @line(i64 %me, i64 {sleeps})
  %lock_at = call ptr @line(i64 %me, i64 {lock})
  %lock = load ptr, ptr %lock_at
  br label %look
look:
  %seen = phi i64 [0, %entry], [%epoch, %help], [%seen, %idle], [%seen, %sleep], [%seen, %cancel]
  %spins = phi i64 [0, %entry], [0, %help], [%longer, %idle], [0, %sleep], [0, %cancel]
  %epoch = load atomic i64, ptr {epoch_at} acquire, align 8
  %quiet = icmp eq i64 %epoch, %seen
  br i1 %quiet, label %idle, label %help
help:
  call void @work(i64 %me)
  br label %look
idle:
  call void @wait(i64 %spins)
  %longer = add i64 %spins, 1
  %tired = icmp uge i64 %longer, {spins}
  br i1 %tired, label %announce, label %look
announce:
  store atomic i64 1, ptr %sleeps seq_cst, align 8
  %latest = load atomic i64, ptr {epoch_at} seq_cst, align 8
  %still = icmp eq i64 %latest, %seen
  br i1 %still, label %sleep, label %cancel
cancel:
  ; Whoever clears the flag first decides: if the caller did, its release must be consumed.
  %flag = atomicrmw xchg ptr %sleeps, i64 0 seq_cst
  %woken = icmp eq i64 %flag, 0
  br i1 %woken, label %sleep, label %look
sleep:
  %acquire = load ptr, ptr @acquire
  call i32 %acquire(ptr %lock, i32 1)
  br label %look
}}

define void @launch(ptr %function, ptr %table, i64 %tasks) {{
entry:
  %claim = cmpxchg ptr {busy_at}, i64 0, i64 1 acquire monotonic
  %is_ours = extractvalue {{i64, i1}} %claim, 1
  br i1 %is_ours, label %post, label %alone
alone:
  call void @launch_alone(ptr %function, ptr %table, i64 %tasks)
  ret void
post:
  store volatile ptr %function, ptr {function_at}
  store volatile ptr %table, ptr {table_at}
  store atomic i64 %tasks, ptr {remaining_at} release, align 8
  br label %deal
deal:
  %thread = phi i64 [0, %post], [%next, %deal]
  %first = phi i64 [0, %post], [%end, %deal]
  %next = add i64 %thread, 1
  %scaled = mul i64 %tasks, %next
  %end = udiv i64 %scaled, {threads}
  %high = shl i64 %end, 32
  %ticket = or i64 %high, %first
  %share = call ptr @line(i64 %thread, i64 {share})
  store atomic i64 %ticket, ptr %share release, align 8
  %dealt = icmp eq i64 %next, {threads}
  br i1 %dealt, label %start, label %deal
start:
  atomicrmw add ptr {epoch_at}, i64 1 seq_cst
  br label %check
check:
  %worker = phi i64 [0, %start], [%later, %checked]
  %sleeps = call ptr @line(i64 %worker, i64 {sleeps})
  %seen = load atomic i64, ptr %sleeps seq_cst, align 8
  %awake = icmp eq i64 %seen, 0
  br i1 %awake, label %checked, label %clear
clear:
  %flag = atomicrmw xchg ptr %sleeps, i64 0 seq_cst
  %cancelled = icmp eq i64 %flag, 0
  br i1 %cancelled, label %checked, label %wake
wake:
  %lock_at = call ptr @line(i64 %worker, i64 {lock})
  %lock = load ptr, ptr %lock_at
  %release = load ptr, ptr @release
  call void %release(ptr %lock)
  br label %checked
checked:
  %later = add i64 %worker, 1
  %all = icmp eq i64 %later, {threads}
  br i1 %all, label %help, label %check
help:
  call void @work(i64 0)
  br label %finish
finish:
  %spins = phi i64 [0, %help], [%longer, %idle]
  %remaining = load atomic i64, ptr {remaining_at} acquire, align 8
  %done = icmp eq i64 %remaining, 0
  br i1 %done, label %exit, label %idle
idle:
  call void @wait(i64 %spins)
  %longer = add i64 %spins, 1
  br label %finish
exit:
  store atomic i64 0, ptr {busy_at} release, align 8
  ret void
}}

define void @launch_alone(ptr %function, ptr %table, i64 %tasks) {{
entry:
  br label %run
run:
  %task = phi i64 [0, %entry], [%next, %run]
  call void %function(ptr %table, i64 %task, i64 0)
  %next = add i64 %task, 1
  %done = icmp eq i64 %next, %tasks
  br i1 %done, label %exit, label %run
exit:
  ret void
}}
"""


class Launches(NamedTuple):
    """The addresses of two functions that run a kernel's tasks: on the pool, and on the caller."""

    shared: int
    alone: int


def _python(name: str, result: type | None, *parameters: type) -> Any:
    """A function of Python's own portable layer for threads and memory."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _system_calls() -> dict[str, Any]:
    """What the native code calls, by the name of the global that holds its address."""
    locks = {name: _python(f"PyThread_{name}_lock", None) for name in ("acquire", "release")}
    if sys.platform == "win32":
        return locks | {"yield": ctypes.WinDLL("kernel32").SwitchToThread}
    return locks | {"yield": ctypes.CDLL(None).sched_yield}


def _instructions(triple: str) -> dict[str, str]:
    """An Arm core must pass an `isb` before it runs code that another has written.

    That also serves as its pause, since most of them take `yield` for no operation.
    """
    if is_arm(triple):
        return dict.fromkeys(("pause", "see_new_code"), "call void @llvm.aarch64.isb(i32 15)")
    pause = "call void @llvm.x86.sse2.pause()" if triple.startswith("x86") else ""
    return {"pause": pause, "see_new_code": ""}


def _in_state(offset: int) -> str:
    return f"getelementptr (i8, ptr @state, i64 {offset})"


def _state_bytes(target: Target) -> int:
    return (_THREADS + target.threads) * _LINE_BYTES


def pool_ir(target: Target) -> str:
    return _IR.format(
        **{f"{name}_at": _in_state(at * _LINE_BYTES) for at, name in enumerate(_LINES)},
        **_instructions(target.triple),
        table_at=_in_state(_JOB * _LINE_BYTES + 8),
        size=_state_bytes(target),
        threads=target.threads,
        line=_LINE_BYTES,
        share=_SHARE,
        sleeps=_SLEEPS,
        lock=_LOCK,
        spins=_SPINS_BEFORE_SLEEP,
    )


@cache
def launches() -> Launches:
    """Starts the pool. A caller that finds it busy runs the tasks itself, to the same bits."""
    target, pointer = host(), ctypes.c_void_p
    code = MachineCode([support_code(pool_ir(target))], target)
    worker, launch, launch_alone = map(code.address, ("worker", "launch", "launch_alone"))
    state = code.address("state")
    for name, function in _system_calls().items():
        pointer.from_address(code.address(name)).value = ctypes.cast(function, pointer).value
    code.keep_forever()  # Workers outlive the interpreter's objects.

    def start_workers() -> None:
        ctypes.memset(state, 0, _state_bytes(target))
        for thread in range(1, target.threads):
            lock = _python("PyThread_allocate_lock", pointer)()
            _python("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)(lock, 1)
            pointer.from_address(state + (_THREADS + thread) * _LINE_BYTES + _LOCK).value = lock
            _python("PyThread_start_new_thread", ctypes.c_ulong, pointer, pointer)(worker, thread)

    start_workers()
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=start_workers)
    return Launches(launch, launch_alone)
