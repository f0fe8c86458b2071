"""What the inline functions cost, in cycles for one vector. Rough figures do, to rank schedules."""

from collections.abc import Iterable

from dlplugins.compiler.loop_ir import Apply, Expr, subexpressions

FUNCTION_COSTS = {
    "divide": 4,
    "sqrt": 6,
    "exp": 10,
    "expm1": 10,
    "tanh": 16,
    "log": 16,
    "log1p": 22,
    **dict.fromkeys(("sin", "cos", "tan", "erf", "arctan", "arcsin", "arccos", "arctan2"), 25),
    **dict.fromkeys(("sinh", "cosh", "arcsinh", "arccosh", "arctanh", "exp2", "log2", "log10"), 25),
    **dict.fromkeys(
        ("power", "cbrt", "hypot", "logaddexp", "remainder", "floor_divide", "fmod"), 60
    ),
}


def arithmetic_cost(exprs: Iterable[Expr]) -> float:
    applied = (part for expr in exprs for part in subexpressions(expr) if isinstance(part, Apply))
    return sum(FUNCTION_COSTS.get(part.function, 0.4) for part in applied)
