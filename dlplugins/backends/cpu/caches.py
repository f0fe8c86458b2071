"""The sizes of the processor's caches, as each system reports them.

They are the first core's, wherever the process runs, since blocks decide how sums are rounded.
"""

import ctypes
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

_SYSFS = Path("/sys/devices/system/cpu/cpu0/cache")


class Caches(NamedTuple):
    """In bytes. The defaults are for a level that the system does not report."""

    first: int = 48 << 10
    second: int = 1 << 20
    """One core's share."""
    last: int = 32 << 20


# A virtual machine may claim any size, and shares a large last level with its neighbours.
_SMALLEST, _LARGEST = Caches(16 << 10, 256 << 10, 4 << 20), Caches(128 << 10, 4 << 20, 64 << 20)


class Reported(NamedTuple):
    """A cache that holds data."""

    level: int
    nbytes: int
    sharers: int
    """How many processors use it, hyperthreads included."""


@cache
def caches() -> Caches:
    return summarised(_reported())


def summarised(reported: Iterable[Reported]) -> Caches:
    levels = {each.level: each for each in reported if each.nbytes and each.sharers}
    first, second = levels.get(1), levels.get(2)
    if not (first and second):
        return Caches()
    cores = max(second.sharers // first.sharers, 1)
    # A second level that one core has alone is seldom the last: some firmware omits the third.
    last = levels[3].nbytes if 3 in levels else second.nbytes if cores > 1 else Caches().last
    sizes = first.nbytes, second.nbytes // cores, last
    return Caches(*map(min, map(max, sizes, _SMALLEST), _LARGEST))


def from_sysfs(folder: Path) -> Iterator[Reported]:
    for index in folder.glob("index*"):
        with suppress(OSError, ValueError):  # Linux leaves out what the firmware does not say.
            kind, level, size, mask = (
                (index / name).read_text().strip()
                for name in ("type", "level", "size", "shared_cpu_map")
            )
            if kind != "Instruction":
                sharers = int(mask.replace(",", ""), 16).bit_count()
                yield Reported(int(level), int(size.removesuffix("K")) << 10, sharers)


def sysctl(name: str) -> int:
    """A number that macOS reports, or 0 if it has no such entry."""
    value, length = ctypes.c_int64(), ctypes.c_size_t(8)
    pointers = map(ctypes.byref, (value, length))
    ctypes.CDLL(None).sysctlbyname(name.encode(), *pointers, None, ctypes.c_size_t(0))
    return value.value


def from_sysctl(ask: Callable[[str], int]) -> Iterator[Reported]:
    def quickest(name: str) -> int:
        return ask(f"hw.perflevel0.{name}")

    hyperthreads = quickest("logicalcpu") // max(quickest("physicalcpu"), 1)
    yield Reported(1, quickest("l1dcachesize"), hyperthreads)
    for level in (2, 3):
        yield Reported(level, quickest(f"l{level}cachesize"), quickest(f"cpusperl{level}"))


if sys.platform == "win32":
    # A SYSTEM_LOGICAL_PROCESSOR_INFORMATION: mask, relationship, and a cache's level, size and type.
    _RECORD = struct.Struct("<QI4xB3xII4x")
    _RELATION_CACHE, _UNIFIED, _DATA = 2, 0, 2

    def _reported() -> Iterator[Reported]:
        ask, length = ctypes.WinDLL("kernel32").GetLogicalProcessorInformation, ctypes.c_uint32()
        ask(None, ctypes.byref(length))
        records = ctypes.create_string_buffer(length.value)
        ask(records, ctypes.byref(length))
        for mask, relationship, level, nbytes, kind in _RECORD.iter_unpack(records):
            if mask & 1 and relationship == _RELATION_CACHE and kind in (_UNIFIED, _DATA):
                yield Reported(level, nbytes, mask.bit_count())

elif sys.platform == "darwin":

    def _reported() -> Iterator[Reported]:
        return from_sysctl(sysctl)

else:

    def _reported() -> Iterator[Reported]:
        return from_sysfs(_SYSFS)
