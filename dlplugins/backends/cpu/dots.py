"""Dot instructions, which multiply and add the two bfloat16 or four int8 of each lane's word.

A product of such factors becomes a product of words, and is then scheduled as any other.
"""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from dlplugins.backends.cpu.target import Target
from dlplugins.backends.llvm.vectors import Vector, matched
from dlplugins.compiler import loop_ir as ir
from dlplugins.compiler.loop_transforms import stores_from
from dlplugins.compiler.narrow import (
    INT8,
    WORD_BYTES,
    as_words,
    decoded_by,
    dot_axis,
    overlaps,
    widened,
)
from dlplugins.graph.sizes import divides, larger
from dlplugins.graph.spec import BOOL, FLOAT32, DType

_WORD: DType = np.dtype(np.uint32)
_SIGN_BITS = 0x80808080


class Dot(NamedTuple):
    intrinsic: str
    feature: str
    lanes: int
    dtype: DType
    factor_type: str
    """As the intrinsic takes each."""
    is_unsigned: bool = False
    """Whether its first factor is."""

    def added(self, total: Vector, left: Vector, right: Vector) -> Vector:
        code, width = total.code, total.width
        whole = [min(lane, width) for lane in range(self.lanes)]
        total, *words = (
            each if width == self.lanes else each.shuffled(whole)
            for each in matched(total, left, right)
        )
        kind = self.factor_type
        factors = [f"{kind} {code.pure(f'bitcast {each} to {kind}')}" for each in words]
        function = f"{total.type} @llvm.{self.intrinsic}"
        code.module.declare(f"declare {function}({total.type}, {kind}, {kind})")
        total = total.made(f"call {function}({total}, {', '.join(factors)})")
        return total if width == self.lanes else total.shuffled(range(width))


DOTS = {
    f"dot.{dot.intrinsic}": dot
    for dot in (
        Dot("x86.avx512bf16.dpbf16ps.512", "avx512bf16", 16, ir.BFLOAT16, "<32 x bfloat>"),
        Dot("x86.avx512.vpdpbusd.512", "avx512vnni", 16, INT8, "<16 x i32>", is_unsigned=True),
        Dot("x86.avx512.vpdpbusd.256", "avxvnni", 8, INT8, "<8 x i32>", is_unsigned=True),
        Dot("aarch64.neon.bfdot.v4f32.v8bf16", "bf16", 4, ir.BFLOAT16, "<8 x bfloat>"),
        Dot("aarch64.neon.sdot.v4i32.v16i8", "dotprod", 4, INT8, "<16 x i8>"),
    )
}
"""By the name of their function in a stage, whose operands are two words and, for int8, a scale."""


@cache
def dots_of(target: Target) -> dict[DType, str]:
    features = target.features.split(",")
    return {
        dot.dtype: name
        for name, dot in DOTS.items()
        if f"+{dot.feature}" in features and dot.lanes * WORD_BYTES == target.vector_bytes
    }


def dot_in(stage: ir.Stage) -> Dot | None:
    return DOTS.get(stage.body.function) if isinstance(stage.body, ir.Apply) else None


def sums_integers(stage: ir.Stage) -> bool:
    return (dot := dot_in(stage)) is not None and dot.dtype == INT8


def on_words(stage: ir.Stage, target: Target) -> list[ir.Stage]:
    """The stage with a dot instruction where one serves, after any stage that this needs."""
    if (axis := dot_axis(stage, frozenset(dots_of(target)))) is None:
        return [stage]
    assert isinstance(stage.body, ir.Apply)
    name = dots_of(target)[stage.factors[0].dtype]
    dot, operands = DOTS[name], stage.body.operands
    count, factors = WORD_BYTES // dot.dtype.itemsize, stage.factors
    scales = [each for x in operands for each in decoded_by(x, "scaled")[1:]]
    if decoded_by(operands[0], "scaled"):  # The weight comes first.
        factors, operands = factors[::-1], operands[::-1]
    words, before = [_words(each, axis, count) for each in factors], []
    for at, load in enumerate(factors):
        if isinstance(words[at], ir.Apply) and overlaps(load, stage.extents):
            before.append(_interleaved(load, axis, count))
            words[at] = load._replace(buffer=before[-1].result.buffer)
    total: ir.Expr = ir.Accumulator(FLOAT32)
    if dot.is_unsigned:
        # With 128 added to every entry of one factor, the sum gains 128 times that of the other.
        words[0] = ir.Apply("unsigned", (words[0], ir.literal(_SIGN_BITS, _WORD)), _WORD)
        before.append(_sums_of(stage, factors[1], scales))
        excess = _applied("multiply", before[-1].result, ir.literal(128, FLOAT32))
        total = _applied("subtract", total, excess)
    if not divides(count, stage.extents[axis]):
        total = _applied("add", total, _odd_term(stage, axis))
    if dot.dtype == INT8:
        words.append(scales[0] if scales else ir.literal(1, FLOAT32))
    extents = tuple(n // count if at == axis else n for at, n in enumerate(stage.extents))
    body, stores = _applied(name, *words), stores_from(stage, total)
    return [*before, replace(stage, extents=extents, body=body, stores=stores)]


def _applied(function: str, *operands: ir.Expr) -> ir.Expr:
    return ir.Apply(function, operands, FLOAT32)


def _words(load: ir.Access, axis: int, count: int) -> ir.Expr:
    if view := as_words(load, axis):
        return view
    step = load.strides[axis]
    strides = [n * count if at == axis else n for at, n in enumerate(load.strides)]
    return ir.Apply("word", tuple(load.restrided(strides, at * step) for at in range(count)), _WORD)


def _interleaved(load: ir.Access, axis: int, count: int) -> ir.Stage:
    """Makes words of a whole buffer, since packing its windows would copy each value many times."""
    part, size = load.strides[axis], load.buffer.size // count
    words = _words(ir.Access(load.buffer, 0, (part, 1)), 0, count)
    target = ir.Access(ir.Buffer(size, _WORD), 0, (part, 1))
    return ir.Stage((size // part, part), (ir.Store(target, words),))


def _sums_of(stage: ir.Stage, load: ir.Access, scales: list[ir.Expr]) -> ir.Stage:
    """Of one factor alone, over the depth."""
    extents = tuple(
        n if load.varies(axis) or axis >= stage.rank else 1 for axis, n in enumerate(stage.extents)
    )
    held = (*extents[: stage.rank], *[1] * stage.reduced)
    sums = ir.Access(ir.Buffer(math.prod(held), FLOAT32), 0, ir.dense_strides(held))
    limits = (x for x in stage.limits if any(x.strides[a] for a, n in enumerate(extents) if n != 1))
    store, body = ir.Store(sums, ir.Accumulator(FLOAT32)), _applied("scaled", load, *scales)
    return ir.Stage(extents, (store,), stage.reduced, "add", body, tuple(limits))


def _odd_term(stage: ir.Stage, axis: int) -> ir.Expr:
    """The last term of the only reduced axis, if no pair has it."""
    depth = stage.extents[axis]
    last = [
        widened(x.restrided((*x.strides[:axis], 0), x.strides[axis] * larger(depth - 1, 0)))
        for x in stage.factors
    ]
    is_odd = ir.literal(depth % 2, BOOL)
    return _applied("where", is_odd, _applied("multiply", *last), ir.literal(0, FLOAT32))
