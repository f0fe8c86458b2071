"""The processor, as far as schedules need to know it."""

from functools import cache
from typing import NamedTuple

from llvmlite import binding

from dlplugins.backends.cpu.arm import dot_features, is_arm
from dlplugins.backends.cpu.processors import thread_count


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    threads: int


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
    if is_arm(triple):
        features.update(dot_features())
    cpu = binding.get_host_cpu_name()
    return Target(triple, cpu, features.flatten(), vector_bytes, registers, thread_count())
