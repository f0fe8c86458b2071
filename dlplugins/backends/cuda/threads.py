"""What threads of a block know of themselves, and how they work together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dlplugins.backends.llvm.builder import Function
from dlplugins.backends.llvm.codegen import Position
from dlplugins.backends.llvm.vectors import Vector
from dlplugins.graph.spec import Shape

_NARROW = 1 << 31


class Index(NamedTuple):
    """A whole number under `bound`. That keeps most in 32 bits, and spares needless division."""

    code: Function
    name: str
    bound: int

    @property
    def bits(self) -> int:
        return 32 if self.bound <= _NARROW else 64

    def in_bits(self, bits: int) -> str:
        if bits == self.bits or self.name.isdecimal():
            return self.name
        change = "zext" if bits > self.bits else "trunc"
        return self.code.pure(f"{change} i{self.bits} {self.name} to i{bits}")

    def _like(self, other: "Index | int") -> "Index":
        return Index(self.code, str(other), other + 1) if isinstance(other, int) else other

    def _made(self, instruction: str, other: "Index | int", bound: int) -> "Index":
        if bound == 1:
            return Index(self.code, "0", 1)
        other = self._like(other)
        widest = self._replace(bound=max(bound, self.bound, other.bound))
        bits = widest.bits
        name = self.code.pure(f"{instruction} i{bits} {self.in_bits(bits)}, {other.in_bits(bits)}")
        return widest._replace(name=name).known_under(bound)

    def known_under(self, bound: int) -> "Index":
        return Index(self.code, self.in_bits(self._replace(bound=bound).bits), bound)

    def plus(self, other: "Index | int") -> "Index":
        other = self._like(other)
        if 1 in (self.bound, other.bound):
            return self if other.bound == 1 else other
        return self._made("add nuw", other, self.bound + other.bound - 1)

    def times(self, n: int) -> "Index":
        return self if n == 1 else self._made("mul nuw", n, (self.bound - 1) * n + 1)

    def over(self, n: int) -> "Index":
        return self if n == 1 else self._made("udiv", n, (self.bound - 1) // n + 1)

    def modulo(self, n: int) -> "Index":
        return self if self.bound <= n else self._made("urem", n, n)

    def digits(self, radices: Sequence[int]) -> list["Index"]:
        """Most significant first. What is left over is dropped."""
        found, rest = [], self
        for radix in reversed(radices):
            found.append(rest.modulo(radix))
            rest = rest.over(radix)
        return found[::-1]

    def is_under(self, n: int) -> str:
        if self.bound <= n:
            return "true"
        return self.code.pure(f"icmp ult i{self.bits} {self.name}, {n}")

    def clamped(self, n: int) -> "Index":
        """Itself if it is under `n`, and else 0: a position that is safe to load from."""
        if self.bound <= n:
            return self
        kind = f"i{self.bits}"
        name = self.code.pure(f"select i1 {self.is_under(n)}, {kind} {self.name}, {kind} 0")
        return self._replace(name=name).known_under(n)


def counting(code: Function, counter: str, count: int) -> Index:
    """The counter of a loop, as an index."""
    return Index(code, counter, 2 * _NARROW).known_under(count)


def located(position: Position, extents: Shape, axes: Sequence[int], index: Index) -> Position:
    """Moves a position by an index that counts through `axes` in C order. It must lie within them."""
    radices = [extents[axis] for axis in axes]
    for axis, digit in zip(axes, index.digits(radices), strict=True):
        position = position.advanced(axis, digit.in_bits(64))
    return position


def special_register(code: Function, name: str, bound: int) -> Index:
    read = code.module.intrinsic("i32", f"nvvm.read.ptx.sreg.{name}.x")
    return Index(code, code.pure(read), bound)


def barrier(code: Function) -> None:
    """Every thread of the block must reach it. Each then sees what the others stored."""
    code.do(code.module.intrinsic("void", "nvvm.barrier0"))


def prefetch(code: Function, pointer: str) -> None:
    """Into the nearest cache. It does nothing for shared memory."""
    code.do(f'call void asm sideeffect "prefetch.L1 [$0];", "l"(ptr {pointer})')


def ballot(code: Function, condition: str) -> str:
    """A bit for each lane of the warp."""
    vote = code.module.intrinsic("i32", "nvvm.vote.ballot.sync", "i32 -1", f"i1 {condition}")
    return code.effect(vote)


def from_other_lane(value: Vector, flipped: int) -> Vector:
    """A value in the lane whose number differs in the bits `flipped`. The whole warp must ask."""
    code, size = value.code, value.dtype.itemsize
    if size == 8:
        bits = value.view(np.uint64)
        halves = (half.astype(np.uint32) for half in (bits, bits >> 32))
        low, high = (from_other_lane(half, flipped).astype(np.uint64) for half in halves)
        return (low | (high << 32)).view(value.dtype)
    word = value.view(np.int32) if size == 4 else value.astype(np.int32)
    arguments = "i32 -1", f"i32 {word.lane(0)}", f"i32 {flipped}", "i32 31"
    other = code.effect(code.module.intrinsic("i32", "nvvm.shfl.sync.bfly.i32", *arguments))
    word = word.made(f"bitcast i32 {other} to <1 x i32>")
    return word.view(value.dtype) if size == 4 else word.astype(value.dtype)
