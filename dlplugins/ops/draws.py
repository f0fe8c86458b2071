"""Random numbers as a pure function of a key and a position, so that every machine agrees."""

import math
from collections.abc import Sequence

import numpy as np

from dlplugins.graph.op_types import Composite
from dlplugins.graph.spec import DType, Shape, Value
from dlplugins.ops.elementwise import cast
from dlplugins.ops.shapes import positions

MOST_DRAWN = 2**32


def _scrambled(x: Value, factors: Sequence[np.unsignedinteger], shifts: Sequence[int]) -> Value:
    """Alternate shifts and odd factors: a bijection in which each bit moves every other."""
    x = (x ^ (x >> shifts[0])) * factors[0]
    x = (x ^ (x >> shifts[1])) * factors[1]
    mixed: Value = x ^ (x >> shifts[2])
    return mixed


def _mix64(x: Value) -> Value:
    """With the constants of SplitMix64 (Steele, Lea and Flood, 2014)."""
    factors = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
    return _scrambled(x, factors, (30, 27, 31))


def _mix32(x: Value) -> Value:
    """With the constants of MurmurHash3's finaliser."""
    return _scrambled(x, (np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)), (16, 13, 16))


def _bits(counters: tuple[Value, ...], shape: Shape, word: int) -> Value:
    key: Value | np.uint64 = np.uint64(0x9E3779B97F4A7C15 * (word + 1) % 2**64)
    for counter in counters:
        key = _mix64(key + cast(counter, np.uint64))
    place = cast(positions(key, shape=shape), np.uint32)
    return _mix32(_mix32(place + cast(key, np.uint32)) ^ cast(key >> 32, np.uint32))


def _unit(counters: tuple[Value, ...], shape: Shape, dtype: DType, word: int) -> Value:
    def top(count: int, word: int) -> Value:
        return cast(cast(_bits(counters, shape, word) >> (32 - count), np.int32), dtype)

    if dtype.itemsize == 4:
        return top(24, word) * 2.0**-24
    return (top(26, word) * 2.0**27 + top(27, word + 1)) * 2.0**-53


@Composite
def uniform(*counters: Value, shape: Shape, dtype: DType) -> Value:
    """In [0, 1). The counters are the run, the draw within it, and the step of each scan."""
    return _unit(counters, shape, dtype, 0)


@Composite
def normal(*counters: Value, shape: Shape, dtype: DType) -> Value:
    """By the Box-Muller transform."""
    radius: Value = np.sqrt(-2 * np.log(1 - _unit(counters, shape, dtype, 0)))
    return radius * np.cos(2 * math.pi * _unit(counters, shape, dtype, 2))
