"""Reads from a function's bytecode where it decides, and on which of its variables."""

import dis
from functools import lru_cache
from types import CodeType
from typing import Any, Literal, NamedTuple

from dlplugins.training.spelling import CONSTANTS, VARIABLES, Code, instructions_of, start_of

# Each is made of pieces, and so may match a formula at every size that is tried, but not at all.
_PIECEWISE = (
    "min max minimum maximum fmin fmax clip bool where select heaviside sign copysign abs absolute "
    "fabs int round rint around floor ceil trunc fix divmod floor_divide mod fmod remainder gcd lcm "
    "isqrt bit_length sorted get take item index bisect bisect_left bisect_right searchsorted "
    "digitize interp"
)
_STEPPING = ("//", ">>", "%", "&")
_NOT_OF_VALUES = {"isinstance", "hasattr", "callable"}
LENGTH = object()
"""Ends the path of a variable that is given to `len`."""
Takes = Literal["anything", "numbers", "floats"]


class Decision(NamedTuple):
    offsets: range
    """Those of its expression, and its own."""
    paths: list[tuple[Any, ...]]
    """The variables in that, each with the attributes and items that are taken of it."""
    takes: Takes
    """An array as an index, like a slice, decides nothing. Nor does `int` of a whole number."""


@lru_cache(maxsize=1024)
def decisions_in(owner: CodeType) -> dict[int, Decision]:
    """By the offset at which a trace function is told of each."""
    code, found = instructions_of(owner), {}
    extended = {x.offset for x in dis.get_instructions(owner) if x.opname == "EXTENDED_ARG"}
    for at, each in enumerate(code):
        if (expression := _decided_on(code, at)) and not _only_raises(code, at):
            offsets = range(expression[0].offset, each.offset + 1)
            decision = Decision(offsets, _paths(expression), _takes(code, at, expression))
            found[each.offset] = decision
            if each.offset - 2 in extended:
                found[each.offset - 2] = decision
    return found


def _is_branch(each: dis.Instruction) -> bool:
    return "JUMP" in each.opname and each.opname.endswith(("TRUE", "FALSE", "OR_POP"))


def _decided_on(code: Code, at: int) -> Code:
    each = code[at]
    if _is_branch(each) or each.opname == "UNARY_NOT":
        test = code[start_of(code, at) : at]
        is_of_type = test[-1].opname == "IS_OP" or str(test[0].argval) in _NOT_OF_VALUES
        return () if is_of_type else test
    if _is_item(each):
        key = code[start_of(code, at) : at]
        return () if any(x.opname == "BUILD_SLICE" or x.argval == "arange" for x in key) else key
    is_step = each.opname == "BINARY_OP" and each.argrepr.strip("=") in _STEPPING
    is_choice = each.opname == "CALL" and _callee(code, at) in _PIECEWISE.split()
    if not (is_step or is_choice or each.opname in ("COMPARE_OP", "CONTAINS_OP")):
        return ()
    expression = code[start_of(code, at + 1) : at]
    is_template = (
        is_step and expression[0].opname in CONSTANTS and type(expression[0].argval) is str
    )
    return () if is_template else expression


def _is_item(each: dis.Instruction) -> bool:
    return each.opname == "BINARY_SUBSCR" or (each.opname, each.argrepr) == ("BINARY_OP", "[]")


def _takes(code: Code, at: int, expression: Code) -> Takes:
    if code[at].opname == "CALL" and _callee(code, at) == "int":
        has_floats = any(x.argrepr in ("/", "**") or type(x.argval) is float for x in expression)
        return "numbers" if has_floats else "floats"
    return "numbers" if _is_item(code[at]) else "anything"


def _callee(code: Code, at: int) -> str:
    end = at - (code[at - 1].opname == "PRECALL")
    for _ in range(code[at].argval):
        end = start_of(code, end)
    names = (x.argval for x in reversed(code[:end]) if x.opname != "PUSH_NULL")
    return str(next(names, ""))


def _only_raises(code: Code, at: int) -> bool:
    """Whether it is a check, one side of which gives no result for a file to differ from."""
    at = next((n for n in range(at, min(at + 3, len(code))) if _is_branch(code[n])), -1)
    if at < 0:
        return False
    target = next(n for n, each in enumerate(code) if each.offset == code[at].argval)
    stops = ("JUMP", "RETURN", "RAISE", "FOR_ITER")
    ends = (
        next((x.opname for x in code[n:] if any(word in x.opname for word in stops)), "")
        for n in (at + 1, target)
    )
    return "RAISE_VARARGS" in ends


def _paths(expression: Code) -> list[tuple[Any, ...]]:
    found = []
    for at, each in enumerate(expression):
        if not each.opname.startswith(VARIABLES):
            continue
        path, rest = [each.argval], list(expression[at + 1 :])
        while rest:
            is_item = rest[1:] and _is_item(rest[1])
            if rest[0].opname != "LOAD_ATTR" and not (is_item and rest[0].opname in CONSTANTS):
                break
            path.append(rest[0].argval)
            del rest[: 1 if rest[0].opname == "LOAD_ATTR" else 2]
        is_called = rest[:1] and "CALL" in rest[0].opname
        is_measured = is_called and any(x.argval == "len" for x in expression[max(at - 2, 0) : at])
        found.append((*path, LENGTH) if is_measured else tuple(path))
    return found
