"""A vector in a register, with operators that write the IR for NumPy's arithmetic."""

import struct
import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from dlplugins.backends.llvm import narrow
from dlplugins.backends.llvm.builder import Function, Number
from dlplugins.compiler.loop_ir import BFLOAT16, is_native
from dlplugins.graph.spec import BOOL, DType

Operand: TypeAlias = "Vector | float"
_HALVES = (BFLOAT16, np.dtype(np.float16))
_Operator = Callable[["Vector", Operand], "Vector"]


@cache
def element_type(dtype: DType) -> str:
    if dtype.kind == "f" and is_native(dtype):
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def _arithmetic(on_float: str, on_integer: str, on_bool: str = "", flip: bool = False) -> _Operator:
    def method(self: "Vector", other: Operand) -> "Vector":
        name = {"f": on_float, "b": on_bool or on_integer}.get(self.dtype.kind, on_integer)
        return self.like(other).binary(name, self) if flip else self.binary(name, other)

    return method


def _comparison(ordered: str, integer: str) -> _Operator:
    def method(self: "Vector", other: Operand) -> "Vector":
        if self.dtype.kind == "f":
            return self.binary(f"fcmp {ordered}", other, BOOL)
        sign = "" if integer in ("eq", "ne") else "s" if self.dtype.kind == "i" else "u"
        return self.binary(f"icmp {sign}{integer}", other, BOOL)

    return method


class Vector:
    """An SSA value of `width` lanes. One of width 1 stands for the same value in every lane."""

    __slots__ = ("code", "dtype", "name", "type", "width")

    def __init__(self, code: Function, name: str, dtype: DType, width: int) -> None:
        self.code = code
        self.name = name
        self.dtype = dtype
        self.width = width
        self.type = f"<{width} x {element_type(dtype)}>"

    @classmethod
    def constant(cls, code: Function, number: float, dtype: DType) -> "Vector":
        if not is_native(dtype):
            text = str(int.from_bytes(dtype.type(number).tobytes(), sys.byteorder))
        elif dtype.kind == "f":
            text = "0x" + struct.pack(">d", dtype.type(number)).hex()
        else:
            text = str(int(number))
        return cls(code, f"splat ({element_type(dtype)} {text})", dtype, 1)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Operand) -> "Vector":
        return other if isinstance(other, Vector) else Vector.constant(self.code, other, self.dtype)

    def made(self, instruction: str, dtype: DType | None = None, width: int = 0) -> "Vector":
        dtype = self.dtype if dtype is None else dtype
        return Vector(self.code, self.code.pure(instruction), dtype, width or self.width)

    def shuffled(self, lanes: Iterable[int], other: "Vector | None" = None) -> "Vector":
        """Picks lanes from this vector followed by `other`."""
        picks = [f"i32 {lane}" for lane in lanes]
        second = other or f"{self.type} poison"
        mask = f"<{len(picks)} x i32> <{', '.join(picks)}>"
        return self.made(f"shufflevector {self}, {second}, {mask}", width=len(picks))

    def widened(self, width: int) -> "Vector":
        if width == self.width:
            return self
        if self.name.startswith("splat"):
            return Vector(self.code, self.name, self.dtype, width)
        if self.dtype == BOOL:
            return self.as_mask().widened(width) < 0
        return self.shuffled([0] * width)

    def as_mask(self) -> "Vector":
        """Booleans as integers of all ones or none. LLVM would sink a bare comparison into loops."""
        return self._converted("sext", np.dtype(np.int32))

    def lane(self, index: Number) -> str:
        kind = "i64" if isinstance(index, str) else "i32"
        return self.code.pure(f"extractelement {self}, {kind} {index if self.width > 1 else 0}")

    def binary(self, instruction: str, other: Operand, dtype: DType | None = None) -> "Vector":
        left, right = matched(self, self.like(other))
        return left.made(f"{instruction} {left}, {right.name}", dtype)

    def intrinsic(self, name: str, *others: Operand) -> "Vector":
        operands = matched(self, *map(self.like, others))
        first = operands[0]
        suffix = f"v{first.width}{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        function = f"{first.type} @llvm.{name}.{suffix}"
        self.code.module.declare(f"declare {function}({', '.join([first.type] * len(operands))})")
        return first.made(f"call {function}({', '.join(map(str, operands))})")

    def patched(self, lanes: "Vector", compute: Callable[[], "Vector"]) -> "Vector":
        """Takes `lanes` from `compute()`, which runs only if there are any: for rare, slow cases."""
        code, (ordinary, lanes) = self.code, matched(self, lanes)
        result = Variable(ordinary)
        bits = code.pure(f"bitcast {lanes} to i{lanes.width}")
        with code.when(code.pure(f"icmp ne i{lanes.width} {bits}, 0")):
            result.set(lanes.where(compute(), ordinary))
        return result.get()

    def library(self, name: str, *others: "Vector") -> "Vector":
        """A function of the C library, a lane at a time."""
        element = element_type(self.dtype)
        function = self.code.module.library + name + "f" * (self.dtype.itemsize == 4)
        parameters = ", ".join([element] * (1 + len(others)))
        self.code.module.declare(f"declare {element} @{function}({parameters}) nounwind")
        operands = matched(self, *others)
        result = Vector(self.code, "poison", self.dtype, operands[0].width)
        for lane in range(result.width):
            arguments = ", ".join(f"{element} {operand.lane(lane)}" for operand in operands)
            value = self.code.pure(f"call {element} @{function}({arguments})")
            result = result.made(f"insertelement {result}, {element} {value}, i32 {lane}")
        return result

    def where(self, then: Operand, otherwise: Operand) -> "Vector":
        model = next(side for side in (then, otherwise) if isinstance(side, Vector))
        test, yes, no = matched(self, model.like(then), model.like(otherwise))
        return yes.made(f"select {test}, {yes}, {no}")

    def _converted(self, instruction: str, dtype: DType) -> "Vector":
        return self.made(f"{instruction} {self} to <{self.width} x {element_type(dtype)}>", dtype)

    def view(self, dtype: DTypeLike) -> "Vector":
        """The same bits as another type."""
        return self._converted("bitcast", np.dtype(dtype))

    def astype(self, dtype: DTypeLike) -> "Vector":
        old, new = self.dtype, np.dtype(dtype)
        if old != new and old in _HALVES:
            return narrow.to_float32(self).astype(new)
        if old != new and new in _HALVES:
            return narrow.rounded(self, new)
        if element_type(old) == element_type(new):
            return Vector(self.code, self.name, new, self.width)
        if new.kind == "b":
            return self.differs(0)
        grows = new.itemsize > old.itemsize or old.kind == "b"
        if old.kind == "f" and new.kind == "f":
            return self._converted("fpext" if grows else "fptrunc", new)
        if new.kind == "f":
            return self._converted("sitofp" if old.kind == "i" else "uitofp", new)
        if old.kind == "f":
            whole = self._converted("fptoui" if new == np.uint64 else "fptosi", np.dtype(np.int64))
            # Out of range the result is arbitrary, but it must be one value: it may be an index.
            return whole.made(f"freeze {whole}").astype(new)
        return self._converted(("sext" if old.kind == "i" else "zext") if grows else "trunc", new)

    # A product and a sum fuse if both say `contract`, and only the sum of a reduction does.
    # Elsewhere `a * b - a * b` would give the product's rounding error, and not 0.
    accumulate = _arithmetic("fadd contract", "add", "or")
    __mul__ = __rmul__ = _arithmetic("fmul contract", "mul", "and")
    __add__ = __radd__ = _arithmetic("fadd", "add", "or")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", flip=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", flip=True)
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __lt__, __le__ = _comparison("olt", "lt"), _comparison("ole", "le")
    __gt__, __ge__ = _comparison("ogt", "gt"), _comparison("oge", "ge")
    equals, differs = _comparison("oeq", "eq"), _comparison("une", "ne")

    def __rshift__(self, other: Operand) -> "Vector":
        return self.binary("ashr" if self.dtype.kind == "i" else "lshr", other)

    def __neg__(self) -> "Vector":
        return self.made(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Vector":
        return self.binary("xor", 1 if self.dtype.kind == "b" else -1)

    def __abs__(self) -> "Vector":
        if self.dtype.kind == "f":
            return self.intrinsic("fabs")
        return (self < 0).where(-self, self) if self.dtype.kind == "i" else self


class Variable:
    """A vector on the stack, which LLVM promotes to a register, so that no phi need be written."""

    def __init__(self, first: Vector) -> None:
        self._like, self._slot = first, first.code.variable(first.type)
        self.set(first)

    def set(self, value: Vector) -> None:
        value.code.do(f"store {value}, ptr {self._slot}")

    def get(self) -> Vector:
        like = self._like
        name = like.code.effect(f"load {like.type}, ptr {self._slot}")
        return Vector(like.code, name, like.dtype, like.width)


def matched(*vectors: Vector) -> list[Vector]:
    width = max(vector.width for vector in vectors)
    return [vector.widened(width) for vector in vectors]
