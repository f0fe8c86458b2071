"""Loads and stores of vectors, whole or up to a ragged end."""

import numpy as np

from dlplugins.backends.llvm.builder import Function
from dlplugins.backends.llvm.vectors import Vector, element_type
from dlplugins.compiler.loop_ir import Write
from dlplugins.graph.spec import BOOL, INT64, DType

BYTE: DType = np.dtype(np.uint8)
_INT32: DType = np.dtype(np.int32)


def stored_type(dtype: DType) -> DType:
    return BYTE if dtype == BOOL else dtype


def alignment(code: Function, nbytes: int) -> str:
    return f"align {nbytes if code.module.is_aligned else 1}"


def lane_mask(code: Function, width: int, valid: str) -> Vector:
    """True in the first `valid` lanes."""
    count = Vector(code, code.pure(f"bitcast i64 {valid} to <1 x i64>"), INT64, 1).astype(_INT32)
    lanes = ", ".join(f"i32 {lane}" for lane in range(width))
    return Vector(code, f"<{lanes}>", _INT32, width) < count


def _masked(code: Function, action: str, like: Vector, result: str, *arguments: str) -> str:
    kind = "f" if element_type(like.dtype)[0] != "i" else "i"
    function = f"{result} @llvm.masked.{action}.v{like.width}{kind}{8 * like.dtype.itemsize}.p0"
    kinds = ", ".join(
        each[: each.index(">") + 1] if each[0] == "<" else each[:3] for each in arguments
    )
    code.module.declare(f"declare {function}({kinds})")
    return f"call {function}({', '.join(arguments)})"


def read(
    code: Function,
    pointer: str,
    dtype: DType,
    width: int,
    changes: bool = False,
    valid: str | None = None,
) -> Vector:
    """Lanes from `valid` on are not touched, and read as 0."""
    zero = Vector(code, "zeroinitializer", stored_type(dtype), width)
    if valid is None:
        load = f"load {zero.type}, ptr {pointer}, {alignment(code, width * dtype.itemsize)}"
    else:
        mask = str(lane_mask(code, width, valid))
        load = _masked(code, "load", zero, zero.type, f"ptr {pointer}", "i32 1", mask, str(zero))
    name = code.effect(load) if changes else code.pure(load)
    return Vector(code, name, zero.dtype, width).astype(dtype)


def write(value: Vector, pointer: str, mode: Write = Write.SET, valid: str | None = None) -> None:
    code = value.code
    if mode is Write.ADD:
        value = read(code, pointer, value.dtype, value.width, True, valid) + value
    stored = value.astype(BYTE) if value.dtype == BOOL else value
    if valid is None:
        code.do(
            f"store {stored}, ptr {pointer}, {alignment(code, value.width * value.dtype.itemsize)}"
        )
    else:
        mask = str(lane_mask(code, value.width, valid))
        code.do(
            _masked(code, "store", stored, "void", str(stored), f"ptr {pointer}", "i32 1", mask)
        )


def is_true(code: Function, pointer: str) -> str:
    """Tests a boolean in memory."""
    return code.effect(f"icmp ne i8 {code.effect(f'load i8, ptr {pointer}')}, 0")
