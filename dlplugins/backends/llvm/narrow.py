"""Conversions to and from 16-bit floats, on their bits, which every processor can do."""

from typing import TYPE_CHECKING

import numpy as np

from dlplugins.compiler.loop_ir import BFLOAT16
from dlplugins.graph.spec import FLOAT32, FLOAT64, DType

if TYPE_CHECKING:
    from dlplugins.backends.llvm.vectors import Vector

_REBIAS = (127 - 15) << 23
"""From the exponent of a float16 to that of a float32."""
_SMALLEST_NORMAL_HALF = 2.0**-14


def to_float32(x: "Vector") -> "Vector":
    bits = x.view(np.uint16).astype(np.uint32)
    if x.dtype == BFLOAT16:
        return (bits << 16).view(FLOAT32)
    size = bits & 0x7FFF
    normal = (size << 13) + (size >= 0x7C00).where(2 * _REBIAS, size.like(_REBIAS))
    subnormal = (size.astype(np.int32).astype(FLOAT32) * 2.0**-24).view(np.uint32)
    return ((size < 0x400).where(subnormal, normal) | ((bits & 0x8000) << 16)).view(FLOAT32)


def rounded(x: "Vector", dtype: DType) -> "Vector":
    """To nearest, with ties to even."""
    x = _rounded_to_odd(x) if x.dtype == FLOAT64 else x.astype(FLOAT32)
    bits = x.view(np.uint32)
    if dtype == BFLOAT16:
        return (_halfway_up(x) >> 16).astype(np.uint16).view(dtype)
    size = abs(x)
    # Adding 0.5 leaves just the bits that a subnormal float16 has.
    subnormal = (size + 0.5).view(np.uint32) & 0x7FF
    normal = _carried(size.view(np.uint32) - _REBIAS, 13) >> 13
    finite = (size < _SMALLEST_NORMAL_HALF).where(subnormal, normal)
    half = (size < 65536).where(finite, x.differs(x).where(0x7E00, bits.like(0x7C00)))
    return (half | ((bits >> 16) & 0x8000)).astype(np.uint16).view(dtype)


def nearest_bfloat16(x: "Vector") -> "Vector":
    """As float32."""
    return (_halfway_up(x) & 0xFFFF0000).view(FLOAT32)


def _halfway_up(x: "Vector") -> "Vector":
    """Bits whose upper half is the nearest bfloat16."""
    return x.differs(x).where(0x7FC00000, _carried(x.view(np.uint32), 16))


def _carried(bits: "Vector", count: int) -> "Vector":
    """So that dropping the lowest `count` rounds to nearest."""
    return bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)


def _rounded_to_odd(x: "Vector") -> "Vector":
    """As a float32 that rounds again to what `x` would."""
    near = x.astype(FLOAT32)
    back = near.astype(FLOAT64)
    towards_zero = near.view(np.uint32) - (abs(back) > abs(x)).astype(np.uint32)
    return (towards_zero | back.differs(x).astype(np.uint32)).view(FLOAT32)
