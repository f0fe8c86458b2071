"""Writes the function that fills a call's table of sizes, and checks their guards.

The table starts with the variables. Next are the bytes of its arena and its work, and then every
extent, stride and offset that the code reads.
"""

from typing import TYPE_CHECKING, NamedTuple

from dlplugins.backends.cpu.artifact import FILL_SIZES
from dlplugins.backends.llvm.builder import Function, Module, Number
from dlplugins.graph.sizes import ShapeEnv, evaluator

if TYPE_CHECKING:
    from dlplugins.backends.cpu.plan import Plan


def reserve_sizes(module: Module, plan: "Plan") -> None:
    assert plan.env is not None
    leading = [*plan.env.variables, _Reserved(plan.nbytes, "arena"), _Reserved(plan.work, "work")]
    module.sizes = {size: slot for slot, size in enumerate(leading)}  # type: ignore[misc]


class _Reserved(NamedTuple):
    """It keeps its slot, even if it is a constant or equals another."""

    size: int
    role: str


class _Integer:
    """An `i64`, with the operators that sizes are made of."""

    def __init__(self, code: Function, name: Number) -> None:
        self._code, self._name = code, name

    def __str__(self) -> str:
        return str(self._name)

    def _with(self, operation: str, other: "_Integer | int") -> "_Integer":
        return _Integer(self._code, self._code.integer(operation, self._name, str(other)))

    def __add__(self, other: "_Integer | int") -> "_Integer":
        return self._with("add", other)

    def __mul__(self, other: "_Integer | int") -> "_Integer":
        return self._with("mul", other)

    __radd__ = __add__

    def __floordiv__(self, divisor: int) -> "_Integer":
        """LLVM rounds towards 0, so a negative dividend is first moved down."""
        return (self + self._with("ashr", 63) * (divisor - 1))._with("sdiv", divisor)


def emit_size_table(module: Module, env: ShapeEnv) -> None:
    """Defines `i64 fill_sizes(table)`, which is negative if a guard fails."""
    code = Function(module, ["ptr"], "i64")
    code.is_glue = True
    (table,) = code.parameters

    def larger(*pair: _Integer | int) -> _Integer:
        call = module.intrinsic("i64", "smax.i64", *(f"i64 {each}" for each in pair))
        return _Integer(code, code.pure(call))

    slots = (code.offset(table, 8 * at) for at in range(len(env.variables)))
    value_of = evaluator([_Integer(code, code.pure(f"load i64, ptr {x}")) for x in slots], larger)
    for size, slot in module.sizes.items():
        value = value_of(size.size if isinstance(size, _Reserved) else size)
        code.do(f"store i64 {value}, ptr {code.offset(table, 8 * slot)}")
    worst: Number = 0
    for room in env.guards:
        worst = code.least(worst, str(value_of(room)))
    code.do(f"ret i64 {worst}")
    module.define(code, FILL_SIZES)
