"""Finds the whole numbers that a model's own Python could compare a batch size with."""

import sys
from collections.abc import Callable, Iterator
from inspect import getattr_static
from types import FrameType
from typing import TypeVar

import numpy as np

from dlplugins.core.origins import is_ours

T = TypeVar("T")

# Enough for `self.config.limits["batch"]`.
_DEEPEST = 4
# A longer collection is data.
_MOST_ITEMS = 16


def with_numbers_seen(call: Callable[[], T]) -> tuple[T, set[int]]:
    """The result, and the literals, variables and attributes of the users' functions that ran."""
    frames: list[FrameType] = []

    def note(frame: FrameType, event: str, argument: object) -> None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if not (is_ours(frame) or package == "numpy" or package in sys.stdlib_module_names):
            frames.append(frame)

    previous = sys.gettrace()
    sys.settrace(note)
    try:
        result = call()
    finally:
        sys.settrace(previous)
    return result, {number for frame in frames for number in _numbers_of(frame)}


def _numbers_of(frame: FrameType) -> Iterator[int]:
    code = frame.f_code
    names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    for root in (*code.co_consts, *frame.f_locals.values(), *map(frame.f_globals.get, names)):
        yield from _reached(root, names, _DEEPEST)


def _reached(value: object, names: set[str], depth: int) -> Iterator[int]:
    """Follows only what the code names, and runs no property."""
    if isinstance(value, int | np.integer):
        yield int(value)
    elif isinstance(value, float):
        yield from [int(value)] if abs(value) < 2**63 else []
    elif isinstance(value, range | slice):
        yield from (end for end in (value.start, value.stop) if isinstance(end, int))
    elif depth and value is not None:
        if isinstance(value, tuple | list | set | frozenset):
            parts = list(value) if len(value) <= _MOST_ITEMS else []
        elif isinstance(value, dict):
            parts = [value[name] for name in names if name in value]
        else:
            parts = [getattr_static(value, name, None) for name in names if name.isidentifier()]
        for part in parts:
            yield from _reached(part, names, depth - 1)
