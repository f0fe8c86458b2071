"""Tells a count, which makes a sum a mean, from a mere factor such as 2.

Both reach the graph as a number, so the evidence is the number and how the code spells it.
"""

import dis
from functools import lru_cache
from itertools import accumulate, pairwise
from types import CodeType
from typing import Literal

from dlplugins.graph.node import Node
from dlplugins.graph.op import CONSTANT
from dlplugins.ops.elementwise import divide

Spelling = Literal["literal", "name", "count", "quotient"]
_VARIABLES = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


def count_in(node: Node, factor: Node, rows: int) -> float | Node | None:
    """What a product or quotient divides its other operand by, if that is a count."""
    divides = node.op is divide
    spelling = _spelling(*node.origin, factor is node.operands[1]) if node.origin else "name"
    is_counted = spelling == "quotient" or (divides and spelling == "count")
    number = CONSTANT.evaluate(**dict(factor.params)) if factor.op is CONSTANT else factor.source
    if not factor.spec.weak or not isinstance(number, int | float):
        if spelling == "literal" or not (divides or is_counted or factor.op is divide):
            return None
        return factor if divides else 1 / factor
    if not number or (spelling == "literal" and not divides):
        return None
    count = abs(number if divides else 1 / number)
    is_of_rows = rows > 2 and round(count, 6) % rows == 0 and count > 1
    is_whole = divides and spelling == "name" and isinstance(number, int)
    return count if is_counted or is_of_rows or is_whole else None


@lru_cache(maxsize=256)
def _spelling(code: CodeType, offset: int, is_right: bool) -> Spelling:
    """That of an operand of the operator at `offset`."""
    *before, operator = (each for each in dis.get_instructions(code) if each.offset <= offset)
    if operator.opname != "BINARY_OP":
        return "name"
    operand = _last_operand(before)
    if not is_right and "_LOAD_FAST" not in operand[0].opname:  # Such an instruction loads both.
        operand = _last_operand(before[: -len(operand)])
    names = {each.argval for each in operand if each.opname.startswith(_VARIABLES)}
    if names <= {"np", "numpy", "math"}:
        return "literal"
    if any(op.argrepr == "/" and last.opname not in _CONSTANTS for last, op in pairwise(operand)):
        return "quotient"
    is_called = any(each.opname == "CALL" or each.argval in ("shape", "size") for each in operand)
    return "count" if is_called else "name"


def _last_operand(instructions: list[dis.Instruction]) -> list[dis.Instruction]:
    depths = accumulate(dis.stack_effect(each.opcode, each.arg) for each in instructions[::-1])
    return instructions[-next((at for at, depth in enumerate(depths, 1) if depth > 0), 0) :]
