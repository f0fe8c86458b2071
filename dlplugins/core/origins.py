"""Finds the user's own line, for messages."""

import linecache
import sys
import warnings
from pathlib import Path
from types import CodeType, FrameType

from dlplugins.core.errors import DLPluginsWarning

# The code and a bytecode offset: a line number costs a table walk, and is seldom needed.
Origin = tuple[CodeType, int]

_PACKAGE = str(Path(__file__).parents[1] / "_")[:-1]


class _Files(dict[str, bool]):
    """Whether each is ours. Every node asks of several, and this is quicker than comparing text."""

    def __missing__(self, name: str) -> bool:
        return self.setdefault(name, name.startswith(_PACKAGE))


_IS_OURS = _Files()


def is_ours(frame: FrameType) -> bool:
    return _IS_OURS[frame.f_code.co_filename]


def user_frame(ours: int = 2) -> FrameType:
    """The innermost frame outside this package. The first few are known to be `ours`."""
    frame = sys._getframe(ours)
    while _IS_OURS[frame.f_code.co_filename] and (outer := frame.f_back):
        frame = outer
    return frame


def current_origin() -> Origin:
    frame = user_frame(3)
    return frame.f_code, frame.f_lasti


def line_of(origin: Origin) -> int:
    code, offset = origin
    lines = (line for start, end, line in code.co_lines() if start <= offset < end and line)
    return next(lines, code.co_firstlineno)


def file_of(code: CodeType) -> str:
    """A notebook's cell goes by its number, and not by the file that stands for it."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell and shell.compile.format_code_name(code.co_filename)
    return " ".join(cell) if cell else code.co_filename


def describe_origin(origin: Origin) -> str:
    """`file:line`, and the line's text where it can be read."""
    code, line = origin[0], line_of(origin)
    text = linecache.getline(code.co_filename, line).strip()
    return f"{file_of(code)}:{line}" + (f": {text}" if text else "")


def warn(message: str) -> None:
    """Warns at the user's line."""
    frame = user_frame()
    warnings.warn_explicit(message, DLPluginsWarning, frame.f_code.co_filename, frame.f_lineno)
