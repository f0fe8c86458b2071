"""Reads from a function's bytecode where it decides, and on which of its variables."""

import dis
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from dlplugins.training.spelling import CONSTANTS, VARIABLES, Code, instructions_of, start_of

_CHOOSERS = {"min", "max", "minimum", "maximum", "clip", "bool", "get", "bisect", "searchsorted"}
_NOT_OF_VALUES = {"isinstance", "hasattr", "callable"}
LENGTH = object()
"""Ends the path of a variable that is given to `len`."""


class Decision(NamedTuple):
    offsets: range
    """Those of its expression."""
    paths: list[tuple[Any, ...]]
    """The variables in that, each with the attributes and items that are taken of it."""


@lru_cache(maxsize=1024)
def decisions_in(owner: CodeType) -> dict[int, Decision]:
    """By the offset at which a trace function is told of each."""
    code, found = instructions_of(owner), {}
    extended = {x.offset for x in dis.get_instructions(owner) if x.opname == "EXTENDED_ARG"}
    for at, each in enumerate(code):
        if (expression := _decided_on(code, at)) and not _only_raises(code, at):
            decision = Decision(range(expression[0].offset, each.offset), _paths(expression))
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
    is_quotient = each.opname == "BINARY_OP" and each.argrepr.strip("=") in ("//", ">>")
    if is_quotient or each.opname in ("COMPARE_OP", "CONTAINS_OP"):
        return code[start_of(code, at + 1) : at]
    is_choice = each.opname == "CALL" and _callee(code, at) in _CHOOSERS
    return code[start_of(code, at + 1) : at] if is_choice else ()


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
            is_item = rest[1:] and (rest[1].opname == "BINARY_SUBSCR" or rest[1].argrepr == "[]")
            if rest[0].opname != "LOAD_ATTR" and not (is_item and rest[0].opname in CONSTANTS):
                break
            path.append(rest[0].argval)
            del rest[: 1 if rest[0].opname == "LOAD_ATTR" else 2]
        is_called = rest[:1] and "CALL" in rest[0].opname
        is_measured = is_called and any(x.argval == "len" for x in expression[max(at - 2, 0) : at])
        found.append((*path, LENGTH) if is_measured else tuple(path))
    return found
