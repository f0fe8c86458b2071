"""Numbers and vectors with Python's operators, for routines that are written out by hand."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from dlplugins.backends.llvm.builder import Function

Operand: TypeAlias = "Term | float"
_BYTES = {"float": 4, "double": 8, "i64": 8}


def _operator(of_floats: str, of_integers: str) -> Callable[["Term", Operand], "Term"]:
    def apply(left: "Term", right: Operand) -> "Term":
        name = of_integers if left.kind.startswith("i") else of_floats
        return left.made(f"{name} {left}, {left.like(right).name}", "i1" if "cmp" in name else "")

    return apply


@dataclass(frozen=True, eq=False)
class Term:
    """A value of the type `kind`, or a vector of `lanes` of them. Products may fuse with sums."""

    code: Function
    name: str
    kind: str
    lanes: int = 1

    __add__ = _operator("fadd contract", "add")
    __sub__ = _operator("fsub contract", "sub")
    __mul__ = _operator("fmul contract", "mul")
    __truediv__ = _operator("fdiv", "sdiv")
    __and__ = _operator("", "and")
    __lt__ = _operator("fcmp olt", "icmp slt")
    __gt__ = _operator("fcmp ogt", "icmp sgt")

    @property
    def type(self) -> str:
        return self.kind if self.lanes == 1 else f"<{self.lanes} x {self.kind}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def made(self, instruction: str, kind: str = "") -> "Term":
        return Term(self.code, self.code.effect(instruction), kind or self.kind, self.lanes)

    def like(self, x: Operand) -> "Term":
        """`x` in this type, and in every lane."""
        if not isinstance(x, Term):
            wide = np.float64(np.float32(x) if self.kind == "float" else x)
            text = str(x) if self.kind.startswith("i") else f"0x{int(wide.view(np.uint64)):016X}"
            x = Term(self.code, text, self.kind)
        if x.kind != self.kind:
            change = "fpext" if self.kind == "double" else "fptrunc"
            x = x.made(f"{change} {x} to {self.kind}", self.kind)
        if x.lanes == self.lanes:
            return x
        one = self.made(f"insertelement {self.type} poison, {x}, i64 0")
        return self.made(
            f"shufflevector {one}, {self.type} poison, <{self.lanes} x i32> zeroinitializer"
        )

    def call(self, intrinsic: str, *others: Operand) -> "Term":
        suffix = f"v{self.lanes}" * (self.lanes > 1) + f"f{8 * _BYTES[self.kind]}"
        arguments = (str(self.like(each)) for each in (self, *others))
        return self.made(self.code.module.intrinsic(self.kind, f"{intrinsic}.{suffix}", *arguments))

    def total(self) -> "Term":
        """Of the lanes."""
        x = self
        while x.lanes > 1:
            half = x.lanes // 2
            masks = (", ".join(f"i32 {start + at}" for at in range(half)) for start in (0, half))
            picks = (
                f"shufflevector {x}, {x}, <{half} x i32> <{mask}>"
                if half > 1
                else f"extractelement {x}, {mask}"
                for mask in masks
            )
            low, high = (Term(x.code, x.code.effect(pick), x.kind, half) for pick in picks)
            x = low + high
        return x

    def choose(self, then: "Term", otherwise: Operand) -> "Term":
        return then.made(f"select {self}, {then}, {then.like(otherwise)}")


@dataclass(frozen=True)
class Place:
    """Memory that is indexed by the element, and read as values like `sample`."""

    pointer: str
    sample: Term

    def __add__(self, at: Term | int) -> "Place":
        code, index = self.sample.code, at.name if isinstance(at, Term) else at
        moved = code.effect(f"getelementptr {self.sample.kind}, ptr {self.pointer}, i64 {index}")
        return Place(moved, self.sample)

    def __getitem__(self, at: Term | int) -> Term:
        x = self.sample
        return x.made(f"load {x.type}, ptr {(self + at).pointer}, align {_BYTES[x.kind]}")

    def __setitem__(self, at: Term | int, value: Operand) -> None:
        x = self.sample.like(value)
        x.code.do(f"store {x}, ptr {(self + at).pointer}, align {_BYTES[x.kind]}")


class Variable:
    def __init__(self, start: Term) -> None:
        self._place = Place(start.code.variable(start.type), start)
        self.set(start)

    def __call__(self) -> Term:
        return self._place[0]

    def set(self, value: Operand) -> None:
        self._place[0] = value
