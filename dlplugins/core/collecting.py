"""Holds Python's cycle collector back during work that makes many objects and keeps them all."""

import gc
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def without_collecting(action: Callable[[], T]) -> T:
    """Each collection would walk every object of the process, which makes a linear pass quadratic."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        return action()
    finally:
        if was_enabled:
            gc.enable()
