"""The GPU, as far as schedules need to know it. Times are in its cycles, and only rank schedules."""

from typing import NamedTuple

WARP = 32
VECTOR_BYTES = 16
"""The widest load. Every buffer starts at a multiple of it, but for some slices."""
MEMORY_LATENCY = 450
EXCHANGE_BYTES = 32 * 1024
SCRATCH_BYTES = 16 * 1024
"""These two share the 48 KiB of shared memory that a block may have on any GPU."""


class Target(NamedTuple):
    name: str
    capability: int
    """Such as 90, for compute capability 9.0."""
    processors: int
    threads: int = 256
    """In a block."""
    resident: int = 2
    """How many blocks a processor has registers for."""
    launch: int = 4000
    """What one more kernel adds to a graph."""
    small: int = 2500
    """Work that one block does in this time is not worth more blocks."""
    in_flight: int = 64
    """How many registers a thread may fill with loads before it uses one."""
    library_from: int = 1 << 27
    """The multiply-adds of the smallest product that may go to cuBLAS. At 0, every one does."""
