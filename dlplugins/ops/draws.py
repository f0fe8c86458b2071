"""Random numbers as a pure function of a key and a position, so that every machine agrees."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from dlplugins.graph.op_types import Composite, Elementwise, Primitive
from dlplugins.graph.spec import FLOAT32, UINT64, DType, Shape, Spec, Value
from dlplugins.ops.elementwise import cast
from dlplugins.ops.shapes import positions

MOST_DRAWN = 2**32
UINT32: DType = np.dtype(np.uint32)
Bits = TypeVar("Bits", bound=Any)
"""Unsigned integers: an array, or a vector in generated code."""


def _scrambled(x: Bits, factors: Sequence[Any], shifts: Sequence[int]) -> Bits:
    """Alternate shifts and odd factors: a bijection in which each bit moves every other."""
    x = (x ^ (x >> shifts[0])) * factors[0]
    x = (x ^ (x >> shifts[1])) * factors[1]
    mixed: Bits = x ^ (x >> shifts[2])
    return mixed


def mixed_key(key: Bits) -> Bits:
    """Of 64 bits, with the constants of SplitMix64 (Steele, Lea and Flood, 2014)."""
    factors = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
    return _scrambled(key, factors, (30, 27, 31))


def _mixed_word(x: Bits) -> Bits:
    """With the constants of MurmurHash3's finaliser."""
    return _scrambled(x, (np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)), (16, 13, 16))


def keyed_bits(place: Bits, key: Bits) -> Bits:
    """32 bits, from a position of 32 and a key of 64."""
    mixed: Bits = _mixed_word(place + key.astype(np.uint32)) ^ (key >> 32).astype(np.uint32)
    return _mixed_word(mixed)


def first_key(word: int) -> int:
    return 0x9E3779B97F4A7C15 * (word + 1) % 2**64


def _random_key(*counters: Value, word: int) -> Value:
    key: np.ndarray = np.array([first_key(word)], np.uint64)  # An array wraps with no warning.
    for counter in counters:
        key = mixed_key(key + np.asarray(counter).astype(np.uint64))
    return key.reshape(())


def _bits_at(places: Value, key: Value) -> Value:
    return keyed_bits(np.asarray(places)[..., None], np.asarray(key)[..., None])[..., 0]


# Each `word` gives another.
random_key = Primitive("random_key", _random_key, lambda *_, word: Spec((), UINT64))
bits_at = Elementwise(_bits_at, name="keyed_bits", dtypes=lambda *_: [UINT32, UINT64, UINT32])


def unit_at(places: Value, counters: Sequence[Value], dtype: DType, word: int = 0) -> Value:
    """In [0, 1): what `uniform` draws at those positions, which are `uint32`."""

    def top(count: int, word: int) -> Value:
        bits = bits_at(places, random_key(*counters, word=word))
        return cast(cast(bits >> (32 - count), np.int32), dtype)

    if dtype.itemsize == 4:
        return top(24, word) * 2.0**-24
    return (top(26, word) * 2.0**27 + top(27, word + 1)) * 2.0**-53


def places_in(x: Value) -> Value:
    return cast(positions(x, shape=x.shape), UINT32)


def dropped_at(places: Value, x: Value, p: Value, *counters: Value) -> Value:
    """Dropout of `x`, whose elements lie at those places of what is dropped from."""
    p = cast(p, float)
    kept = unit_at(places, counters, FLOAT32) >= cast(p, FLOAT32)
    return np.where(kept, x * cast(1 / np.where(p < 1, 1 - p, 1), x.dtype), 0)


def _unit(counters: tuple[Value, ...], shape: Shape, dtype: DType, word: int) -> Value:
    return unit_at(cast(positions(counters[0], shape=shape), UINT32), counters, dtype, word)


@Composite
def uniform(*counters: Value, shape: Shape, dtype: DType) -> Value:
    """In [0, 1). The counters are the run, the draw within it, and the step of each scan."""
    return _unit(counters, shape, dtype, 0)


@Composite
def normal(*counters: Value, shape: Shape, dtype: DType) -> Value:
    """By the Box-Muller transform."""
    radius: Value = np.sqrt(-2 * np.log(1 - _unit(counters, shape, dtype, 0)))
    return radius * np.cos(2 * math.pi * _unit(counters, shape, dtype, 2))
