"""Asks the system which dot instructions an Arm processor has. LLVM only guesses from its name."""

import ctypes
import sys
from typing import NamedTuple

from dlplugins.backends.cpu.caches import sysctl

_AT_HWCAP, _AT_HWCAP2 = 16, 26


class _Feature(NamedTuple):
    linux: tuple[int, int]
    """An entry of the auxiliary vector, and a bit of that."""
    macos: str
    windows: int


_FEATURES = {
    "dotprod": _Feature((_AT_HWCAP, 20), "FEAT_DotProd", 43),
    "i8mm": _Feature((_AT_HWCAP2, 13), "FEAT_I8MM", 66),
    "bf16": _Feature((_AT_HWCAP2, 14), "FEAT_BF16", 68),
}


def is_arm(triple: str) -> bool:
    return triple.startswith(("aarch64", "arm64"))


def _has(feature: _Feature) -> bool:
    if sys.platform == "linux":
        (entry, bit), word = feature.linux, ctypes.c_ulong
        return bool(
            ctypes.CFUNCTYPE(word, word)(("getauxval", ctypes.CDLL(None)))(entry) >> bit & 1
        )
    if sys.platform == "win32":
        return bool(ctypes.WinDLL("kernel32").IsProcessorFeaturePresent(feature.windows))
    return sys.platform == "darwin" and bool(sysctl(f"hw.optional.arm.{feature.macos}"))


def dot_features() -> dict[str, bool]:
    """By LLVM's names for them."""
    return {name: _has(feature) for name, feature in _FEATURES.items()}
