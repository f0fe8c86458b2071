"""Reads from the user's bytecode whether a loop made a node, which one turn does not show."""

import sys
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType

from dlplugins.core.origins import Origin
from dlplugins.training.spelling import instructions_of

_COLLECTING = ("YIELD_VALUE", "LIST_APPEND", "MAP_ADD")


def is_in_adding_loop(origin: Origin | None) -> bool:
    """Whether it is in a loop that adds, and that has ended. The training loop is still running."""
    if origin is None or not (offsets := _adding_loop_around(origin)):
        return False
    return not any(x.f_code is origin[0] and x.f_lasti in offsets for x in _frames())


@lru_cache(maxsize=1024)
def is_call(origin: Origin | None) -> bool:
    """As that of an addition is, if Python's `sum` made it."""
    before = [x for x in instructions_of(origin[0]) if x.offset <= origin[1]] if origin else []
    return bool(before) and "CALL" in before[-1].opname


@lru_cache(maxsize=1024)
def _adding_loop_around(origin: Origin) -> range:
    """The offsets of the innermost, unless that trains, yields or is a comprehension."""
    code = instructions_of(origin[0])
    loops = (range(x.argval, x.offset) for x in code if "JUMP_BACKWARD" in x.opname)
    offsets = min((x for x in loops if origin[1] in x), key=len, default=range(0))
    body = [x for x in code if x.offset in offsets]
    hands_on = any(x.argval == "train" or x.opname in _COLLECTING for x in body)
    adds = any(x.opname == "BINARY_OP" and x.argrepr in ("+", "+=", "-=") for x in body)
    return offsets if adds and not hands_on else range(0)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
