"""The processor, as far as schedules need to know it."""

import os
from functools import cache
from typing import NamedTuple

from llvmlite import binding

_MOST_THREADS = 32


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    threads: int


def thread_count() -> int:
    """One thread for each processor that this process may use, or fewer by `OMP_NUM_THREADS`."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limit = int(asked) if asked.isdecimal() and int(asked) else _MOST_THREADS
    return min(usable or 1, limit, _MOST_THREADS)


@cache
def host() -> Target:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, features = binding.get_process_triple(), binding.get_host_cpu_features()
    if not triple.startswith("x86"):
        vector_bytes, registers = 16, 32
    elif features.get("avx512f"):
        vector_bytes, registers = 64, 32
    else:
        vector_bytes, registers = (32 if features.get("avx") else 16), 16
    cpu = binding.get_host_cpu_name()
    return Target(triple, cpu, features.flatten(), vector_bytes, registers, thread_count())
