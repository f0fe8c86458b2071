"""Records the plain numbers on which a model's Python decides, such as `int(len(x))`.

No stand-in follows those, so one that changes with a free axis could decide otherwise at a size that
was never tried.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from dlplugins.core.collecting import without_collecting
from dlplugins.core.origins import Origin
from dlplugins.graph.guards.packages import TRUST, Trust
from dlplugins.graph.node import births
from dlplugins.onnx.branches import LENGTH, Decision, decisions_in

_MOST_ITEMS = 16
_TAKEN: dict[str, Any] = {"anything": object, "numbers": int | str, "floats": str}


class Decisions(defaultdict[Origin, list[object]]):
    """What each was given, each time that it was made."""

    def __init__(self) -> None:
        super().__init__(list)
        self._made: dict[FrameType, dict[int, object]] = {}
        """In each of the user's frames, the plain numbers that instructions have given."""
        self._pending: dict[FrameType, tuple[int, int, Decision, list[object]]] = {}

    def during(self, call: Callable[[], object]) -> None:
        previous = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Or Python 3.12 would send no frame its opcodes.
        sys.settrace(self._enter)
        try:
            without_collecting(call)  # A finalizer would pass for part of the model.
        finally:
            sys.settrace(previous)
            self._made.clear()
            self._pending.clear()

    def note(self, number: object, frame: FrameType | None) -> None:
        """Takes a number that `frame` gets as a plain one, or has a library work on."""
        while frame is not None and frame not in self._made:
            is_ours = TRUST[frame.f_globals.get("__name__")] is Trust.FRAMEWORK
            frame = None if is_ours else frame.f_back
        if frame is not None:
            made = self._made[frame]
            made[frame.f_lasti] = made.get(frame.f_lasti), number

    def _enter(self, frame: FrameType, event: str, argument: object) -> Any:
        if TRUST[frame.f_globals.get("__name__")] is not Trust.USER:
            return None
        self._made.setdefault(frame, {})
        frame.f_trace = self._step  # From Python 3.13, asking for opcodes does nothing before this.
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return self._step

    def _step(self, frame: FrameType, event: str, argument: object) -> Any:
        if pending := self._pending.pop(frame, None):
            offset, birth, last, given = pending
            made = self._made[frame]
            if last.takes != "floats":
                given += [made.pop(at) for at in sorted(made) if at in last.offsets]
            if next(births) == birth + 1:  # Or else it built a node, as `x > n` does.
                self[frame.f_code, offset].append(given)
        if event == "return":
            self.note(_numbers_in(argument), frame.f_back)
        elif event == "opcode" and (decision := decisions_in(frame.f_code).get(frame.f_lasti)):
            variables = frame.f_globals | dict(frame.f_locals)
            values = (_value_of(path, variables) for path in decision.paths)
            given = [x for x in values if isinstance(x, _TAKEN[decision.takes])]
            self._pending[frame] = frame.f_lasti, next(births), decision, given
        return self._step


def first_varying(calls: Sequence[Decisions]) -> Origin | None:
    """The first decision that was given other numbers in another call."""
    first, *others = calls
    return next(
        (at for at in first if any(x.get(at, first[at]) != first[at] for x in others)), None
    )


def _numbers_in(value: Any, depth: int = 0) -> object:
    """A stand-in is none, a float is text so that NaN equals itself, and an array is its shape."""
    if issubclass(type(value), int | np.integer):
        return int(value)
    if issubclass(type(value), float | np.number):
        return repr(value)
    if type(value) is np.ndarray:
        return value.shape or repr(value)
    if type(value) is range:
        return value
    if isinstance(value, tuple | list | dict) and depth < 2:
        items = value.values() if isinstance(value, dict) else value
        return [_numbers_in(x, depth + 1) for x, _ in zip(items, range(_MOST_ITEMS), strict=False)]
    return None


def _value_of(path: tuple[Any, ...], variables: dict[str, Any]) -> object:
    """Runs none of the user's code. What a property returns is noted as it does."""
    value: Any = variables.get(path[0])
    for key in path[1:]:
        if type(value) is np.ndarray and key in ("shape", "ndim", "dtype"):
            value = getattr(value, key)
        elif key is LENGTH:
            return len(value) if type(value) in (tuple, list, dict, range, np.ndarray) else None
        elif isinstance(value, tuple | list) and type(key) is int:
            value = value[key] if -len(value) <= key < len(value) else None
        elif isinstance(value, dict) and key in value:
            value = dict.get(value, key)
        elif isinstance(key, str) and _numbers_in(value) is None:
            value = inspect.getattr_static(value, key, None)
    return _numbers_in(value)
