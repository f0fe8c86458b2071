"""How the code wrote a number that reaches the graph as a bare value, such as `0.5 / len(y)`."""

import dis
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from types import CodeType
from typing import Literal, NamedTuple

from dlplugins.core.origins import Origin

Source = Literal["length", "width", "tally", "bent", "share", "argument", "outside", "hidden"]
"""A bent number is a function of a tally that does not add up, such as its root."""
Code = Sequence[dis.Instruction]

_WORDS: dict[Source, set[str]] = {
    "tally": {"sum", "nansum", "count_nonzero", "count"},
    "share": {"mean", "average"},
    "length": {"len", "shape", "size", "numel"},
}
_LIBRARY = {"np", "numpy", "math", "float", "int", "max", "min", "abs", "round"}
_BENDING = {"sqrt", "cbrt", "log", "log1p", "log2", "log10"}
_LOCALS = ("LOAD_FAST", "LOAD_NAME")
VARIABLES = (*_LOCALS, "LOAD_GLOBAL", "LOAD_DEREF")
_STORES = ("STORE_FAST", "STORE_NAME", "STORE_DEREF")
CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_CHOICES = ("JUMP_FORWARD", "JUMP_IF_TRUE_OR_POP")
_DEEPEST = 4
GUARD = 1e-3
"""As much as may be added to a count, to keep it from 0."""


class Unknown(NamedTuple):
    source: Source
    power: float = 1
    is_local: bool = False
    """Whether it is computed from the function's own variables, as a batch's count would be."""
    words: tuple[str, ...] = ()


class Spelling(NamedTuple):
    """A product of a literal and of powers of unknowns."""

    literal: float = 1
    unknowns: tuple[Unknown, ...] = ()
    is_passed_a_length: bool = False
    """Whether an argument, or a hidden number, may be one."""

    @property
    def sources(self) -> set[Source]:
        return {each.source for each in self.unknowns}

    def raised(self, power: float) -> "Spelling":
        unknowns = tuple(each._replace(power=each.power * power) for each in self.unknowns)
        return Spelling(self.literal**power, unknowns)


HIDDEN = Spelling(1, (Unknown("hidden"),))
SHIPPED = HIDDEN._replace(is_passed_a_length=True)
"""Our own functions divide by no constant that could equal the rows."""


@lru_cache(maxsize=1024)
def spelling_at(code: CodeType, offset: int, is_right: bool) -> Spelling:
    """That of an operand of the `*` or `/` at `offset`."""
    instructions = [each for each in instructions_of(code) if each.offset <= offset]
    if instructions[-1].opname != "BINARY_OP" or instructions[-1].argrepr.strip("=") not in "*/":
        call = instructions[start_of(instructions, len(instructions)) :]
        words = {each.argval for each in call if isinstance(each.argval, str)}
        if is_right and "average" in words:
            return Spelling(1, (Unknown("tally"),))  # Its weights' sum.
        return HIDDEN if words & {"divide", "true_divide", "multiply"} else SHIPPED
    start = start_of(instructions, end := len(instructions) - 1)
    return _spelt(code, instructions, end if is_right else start, 0)


@lru_cache(maxsize=1024)
def passes_a_length(call: Origin) -> bool:
    """Whether a length, other than that of a later axis, is written among its arguments."""
    owner, offset = call
    code = [each for each in instructions_of(owner) if each.offset <= offset]
    for at in range(start_of(code, len(code)), len(code) - 1):
        each, following = code[at : at + 2]
        is_width = each.argval == "shape" and following.opname in CONSTANTS and following.argval
        if isinstance(each.argval, str) and each.argval in _WORDS["length"] and not is_width:
            return True
        is_variable = each.opname.startswith(VARIABLES) and following.opname != "LOAD_ATTR"
        if is_variable and "length" in _spelt(owner, code, at + 1, 0).sources:
            return True
    return False


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    """As Python 3.11 writes them, where a later one has other instructions for the same thing."""
    found = []
    for each in dis.get_instructions(code):
        if each.opname.count("_FAST") == 2:
            names = [f"{word}_FAST" for word in each.opname.split("_") if word in ("LOAD", "STORE")]
            pairs = zip(names, each.argval, strict=True)
            found += [each._replace(opname=x, opcode=dis.opmap[x], argval=y) for x, y in pairs]
        elif each.opname != "EXTENDED_ARG":
            found.append(each)
        if each.opname == "POP_TOP":
            _join_short_circuit(found)
    cells = code.co_cellvars + code.co_freevars
    return [
        x._replace(opname="LOAD_CLOSURE") if "LOAD_FAST" in x.opname and x.argval in cells else x
        for x in found
    ]


def _join_short_circuit(code: list[dis.Instruction]) -> None:
    """Makes one instruction of an `or` or an `and` that it ends in."""
    last = [x for x in code[-5:] if x.opname not in ("TO_BOOL", "NOT_TAKEN")][-3:]
    if len(last) == 3 and last[0].opname == "COPY" and last[1].opname.endswith(("TRUE", "FALSE")):
        name, offset = f"{last[1].opname.removeprefix('POP_')}_OR_POP", last[0].offset
        joined = last[1]._replace(opname=name, opcode=dis.opmap["NOP"], arg=None, offset=offset)
        code[code.index(last[0]) :] = [joined]


def start_of(code: Code, end: int) -> int:
    """Where the expression that stops at `end` begins."""
    depths = accumulate(dis.stack_effect(x.opcode, x.arg) for x in reversed(code[:end]))
    return end - next((at for at, depth in enumerate(depths, 1) if depth > 0), end)


def _spelt(owner: CodeType, code: Code, end: int, depth: int) -> Spelling:
    if not end:
        return HIDDEN
    for at, each in enumerate(code[:end]):  # In `count or 1`, the second is only a guard.
        if each.opname in _CHOICES and each.argval == code[end].offset:
            return _spelt(owner, code, at, depth)
    last = code[end - 1]
    if last.opname in CONSTANTS and type(last.argval) in (int, float) and last.argval:
        return Spelling(abs(last.argval))
    if last.opname == "UNARY_NEGATIVE":
        return _spelt(owner, code, end - 1, depth)
    if last.opname == "BINARY_OP" and last.argrepr in ("*", "/", "**"):
        left, right = (_spelt(owner, code, at, depth) for at in (start_of(code, end - 1), end - 1))
        if last.argrepr != "**":
            right = right.raised(-1) if last.argrepr == "/" else right
            return Spelling(left.literal * right.literal, left.unknowns + right.unknowns)
        if code[end - 2].opname in CONSTANTS:
            return left.raised(code[end - 2].argval)
    if last.opname.startswith(VARIABLES) and depth < _DEEPEST:
        stores = _stores(code, end, last.argval)
        if len(stores) == 1 and (at := stores[0]) == _value_end(code, at):
            return _spelt(owner, code, at, depth + 1)
    unknown = _unknown(owner, code, end, depth)
    return Spelling(1, (unknown,)) if unknown else Spelling()


def _stores(code: Code, end: int, name: str) -> list[int]:
    return [at for at, x in enumerate(code[:end]) if x.opname in _STORES and x.argval == name]


def _value_end(code: Code, at: int) -> int:
    """For the store at `at`, which may be one of several, as in `rows, width = x.shape`."""
    while at and code[at - 1].opname in (*_STORES, "UNPACK_SEQUENCE", "SWAP"):
        at -= 1
    return at


def _stored(owner: CodeType, code: Code, at: int, depth: int) -> Unknown | None:
    end = _value_end(code, at)
    found = _unknown(owner, code, end, depth)
    is_later_axis = code[end].opname == "UNPACK_SEQUENCE" and at > end + 1
    if found and is_later_axis and found.words[-1:] == ("shape",):
        return found._replace(source="width", words=(code[at].argval,))
    return found


def _is_bent(expression: Code) -> bool:
    """As `np.sqrt(mask.sum())` and `mask.sum() + 1` are, and `np.sqrt(weights).sum()` is not."""
    *_, operand, last = expression
    if last.opname == "BINARY_OP" and last.argrepr in "+-" and operand.opname in CONSTANTS:
        return bool(operand.argval > GUARD)
    depths = list(accumulate(dis.stack_effect(x.opcode, x.arg) for x in expression))
    return str(expression[1].argval) in _BENDING and 1 not in depths[2:-1]


def _unknown(owner: CodeType, code: Code, end: int, depth: int) -> Unknown | None:
    """What an expression that is no product is made from, unless that is literals alone."""
    expression = code[start_of(code, end) : end]
    words = [each.argval for each in expression if isinstance(each.argval, str)]
    loads = [x for x in expression if x.opname.startswith(VARIABLES) and x.argval not in _LIBRARY]
    is_local = any(x.opname.startswith(_LOCALS) and x.argval != "self" for x in loads)
    for source, known in _WORDS.items():
        if known.intersection(words) and any(each.argval not in known for each in loads):
            after = [y for x, y in pairwise(expression) if x.argval == "shape"]
            is_width = source == "length" and any(x.opname in CONSTANTS and x.argval for x in after)
            source = "bent" if source == "tally" and _is_bent(expression) else source
            return Unknown("width" if is_width else source, 1, is_local, tuple(words))
    if any(each.opname == "FOR_ITER" for each in expression):
        return Unknown("argument", is_local=True)
    found = []
    for load in loads:
        if (stores := _stores(code, end - 1, load.argval)) and depth < _DEEPEST:
            found.append(_stored(owner, code, stores[-1], depth + 1))
        else:
            is_given = load.opname.startswith("LOAD_FAST") or load.argval in owner.co_cellvars
            found.append(Unknown("argument" if is_given else "outside", words=(load.argval,)))
    unknowns = list(filter(None, found))
    if len(expression) > 1 and any(each.opname == "LOAD_ATTR" for each in expression[-1:]):
        return Unknown("outside") if loads else None  # A field of an object is not its maker's.
    counts = (each for each in unknowns if each.source not in ("argument", "outside"))
    return next(counts, unknowns[0] if unknowns else None)
