"""Calls into llvmlite. Its objects have finalizers written in Python, which drop a Ctrl-C that falls
in them. So they are made and freed only while compiling, when Ctrl-C is held back.
"""

import ctypes
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import TypeVar

from llvmlite import binding

T = TypeVar("T")


def holding_ctrl_c(action: Callable[[], T]) -> T:
    """Calls `action`, and only then the handler of a SIGINT that came meanwhile."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        return action()
    held: list[int] = []
    try:
        with suppress(ValueError):  # Not the main thread, which alone is interrupted.
            signal.signal(signal.SIGINT, lambda number, _: held.append(number))
        return action()
    finally:
        with suppress(ValueError):
            signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, None)


def run_passes(module: binding.ModuleRef, machine: binding.TargetMachine, *names: str) -> None:
    with (
        binding.create_pipeline_tuning_options(speed_level=1) as options,
        binding.create_pass_builder(machine, options) as builder,
        binding.create_new_module_pass_manager() as passes,
    ):
        for name in names:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, builder)


@cache
def _unlocked_emit() -> Callable[..., int | None]:
    """llvmlite takes one lock round every call. LLVM needs none between separate contexts."""
    library = ctypes.CDLL(binding.ffi.lib._name)  # noqa: SLF001
    pointer = ctypes.c_void_p
    signature = ctypes.CFUNCTYPE(pointer, pointer, pointer, ctypes.c_int, pointer)
    return signature(("LLVMPY_TargetMachineEmitToMemory", library))


def emit_side_by_side(
    jobs: Sequence[tuple[binding.TargetMachine, binding.ModuleRef]], threads: int
) -> list[bytes]:
    """The object file of each module. No two may share a context or a machine."""

    def emit(job: tuple[binding.TargetMachine, binding.ModuleRef]) -> bytes:
        message, lib = ctypes.c_char_p(), binding.ffi.lib
        handles = (ctypes.cast(each, ctypes.c_void_p) for each in job)
        address = _unlocked_emit()(*handles, 1, ctypes.byref(message))
        if address is None:
            raise RuntimeError(f"LLVM could not make machine code: {message.value!r}")
        buffer = ctypes.cast(address, binding.ffi.LLVMMemoryBufferRef)
        try:
            return ctypes.string_at(
                lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer)
            )
        finally:
            lib.LLVMPY_DisposeMemoryBuffer(buffer)

    if len(jobs) > 1 and threads > 1:
        # While the interpreter exits, no thread can start.
        with suppress(RuntimeError), ThreadPoolExecutor(threads) as pool:
            return list(pool.map(emit, jobs))
    return list(map(emit, jobs))
