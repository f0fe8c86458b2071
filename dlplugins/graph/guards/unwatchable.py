"""What traced code must not use, since it gives something new each time: chance, clocks and files."""

import datetime
import io
import os
import pickle
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from dlplugins.core.errors import TracingError
from dlplugins.graph.guards.packages import TRUST, Trust

DRAW, _WRITE = "draw random numbers", "write to a file"
_CURES = {DRAW: "Use `hp.random`, pass the draw as an argument, or remove `@fusible`."}
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time")
_BUILT_IN: dict[Any, str] = {
    os.urandom: DRAW,
    io.open: "open a file",
    np.fromfile: "open a file",
    input: "read input",
    datetime.datetime.now: "read the clock",
    datetime.date.today: "read the clock",
    **{getattr(time, clock + unit): "read the clock" for clock in _CLOCKS for unit in ("", "_ns")},
}
_WRITERS = {"write", "writelines", "writerow", "writerows"}
BUILT_IN_NAMES = {each.__name__ for each in _BUILT_IN} | _WRITERS
"""To tell quickly that a call is of none of them."""


def refusal(deed: str) -> TracingError:
    if deed == _WRITE:
        return TracingError(
            f"Traced code cannot {deed}: it runs once, so later runs would write nothing. Return "
            "the value, and write it outside."
        )
    cure = _CURES.get(deed, "Do that outside, and pass the value in.")
    return TracingError(
        f"Traced code cannot {deed}: it runs once, so every run would see the same value. {cure}"
    )


def deed_of_built_in(function: Any, caller: FrameType | None) -> str | None:
    """Libraries may time themselves, and we open files to quote them."""
    deed = _WRITE if _writes_a_file(function) else _BUILT_IN.get(function)
    while caller is not None and deed is not None:
        trust = TRUST[caller.f_globals.get("__name__")]
        if trust is Trust.USER:
            return deed
        if trust is Trust.FRAMEWORK or deed in ("read the clock", _WRITE):
            break
        caller = caller.f_back
    return None


def _writes_a_file(function: Any) -> bool:
    """Printing is allowed, since it shows when the code is traced."""
    if function.__name__ not in _WRITERS or function.__self__ in (sys.stdout, sys.stderr):
        return False
    is_text = isinstance(function.__self__, io.StringIO | io.BytesIO)
    return type(function.__self__).__module__ in ("_io", "_csv") and not is_text


def deed_of_function(frame: FrameType) -> str | None:
    """For the frame of a library."""
    module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
    if module == "random" and name == "Random.seed" and frame.f_locals["a"] is None:
        return DRAW
    if (module == "threading" and name == "Thread.start") or name.endswith("PoolExecutor.submit"):
        return "hand work to another thread"
    is_stateful = module.startswith(("cupy.random", "tensorflow.python.ops.random_ops"))
    return DRAW if is_stateful else None


def state_reader(value: Any) -> Callable[[], object] | None:
    """If `value` is a random generator, a function that gives its state."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate
    module = str(type(value).__module__)
    if module.startswith("numpy.random") and (hasattr(value, "state") or hasattr(value, "normal")):
        return partial(pickle.dumps, value)
    if module.startswith("torch") and type(value).__name__ == "Generator":
        return lambda: value.get_state().numpy().tobytes()
    return None


def global_generators() -> list[Any]:
    """Those that libraries draw from when they are given none. No library is imported for it."""
    found: list[Any] = [vars(random)["_inst"]]
    if "numpy.random" in sys.modules:
        found.append(sys.modules["numpy.random"].get_bit_generator())
    return [*found, getattr(sys.modules.get("torch"), "default_generator", None)]
