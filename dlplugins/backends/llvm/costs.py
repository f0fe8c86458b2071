"""What the inline functions cost, in cycles for one vector. Rough figures do, to rank schedules."""

from collections.abc import Iterable

from dlplugins.compiler.loop_ir import Expr, functions

FUNCTION_COSTS = {
    **dict.fromkeys(("to_bfloat16", "rounded"), 2),
    "divide": 4,
    "sqrt": 6,
    **dict.fromkeys(("mixed_key", "keyed_bits"), 7),
    "exp": 10,
    "expm1": 10,
    "tanh": 16,
    "log": 16,
    "log1p": 22,
    **dict.fromkeys(("sin", "cos", "tan", "erf", "arctan", "arcsin", "arccos", "arctan2"), 25),
    **dict.fromkeys(("sinh", "cosh", "arcsinh", "arccosh", "arctanh", "exp2", "log2", "log10"), 25),
    **dict.fromkeys(("power", "cbrt", "hypot", "logaddexp"), 60),
    **dict.fromkeys(("remainder", "floor_divide", "fmod"), 60),
}


def arithmetic_cost(exprs: Iterable[Expr]) -> float:
    return sum(FUNCTION_COSTS.get(name, 0.4) for name in functions(exprs))
