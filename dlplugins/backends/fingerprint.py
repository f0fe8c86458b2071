"""The key of a program's code in the cache on disk: everything that the code depends on."""

import hashlib
import sys
from functools import cache
from pathlib import Path

import llvmlite
import numpy as np

from dlplugins.backends.interface import IMPORTED_AT
from dlplugins.graph.op import OPERATIONS, Op
from dlplugins.graph.op_types import Composite, Hosted
from dlplugins.graph.program import Program
from dlplugins.graph.sizes import ShapeEnv, Size
from dlplugins.ops.linalg import Lapack

_PLAIN = (type(None), bool, int, float, str, range, np.generic, Size)


class _UnnamedError(Exception):
    """The program holds something that another process could not recognise."""


@cache
def _compiler() -> bytes | None:
    """Composites are named in a key and not written out, so all of the package's source counts."""
    digest = hashlib.sha256(repr((sys.version, np.__version__, llvmlite.__version__)).encode())
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    # A frozen program has no source. After an upgrade, what is there is not what is running.
    if not sources or any(_changed_at(path) > IMPORTED_AT for path in sources):
        return None
    for path in sources:
        digest.update(path.read_bytes())
    return digest.digest()


def _changed_at(path: Path) -> float:
    """On Windows, `st_ctime` is when a file was made."""
    status = path.stat()
    return status.st_mtime if sys.platform == "win32" else status.st_ctime


def fingerprint(source: Program | str, env: ShapeEnv | None, *settings: object) -> bytes | None:
    """Of a program or of its LLVM IR. A program that calls Python, other than for LAPACK, has none."""
    assumed = ([each.hint for each in env.variables], list(env.guards)) if env else None
    try:
        if (compiler := _compiler()) is None:
            return None
        text = source if isinstance(source, str) else _Writer().text(source)
        return hashlib.sha256(
            compiler + repr((assumed, settings)).encode() + text.encode()
        ).digest()
    except (_UnnamedError, OSError):
        return None


class _Writer:
    def __init__(self) -> None:
        self._texts: dict[object, str] = {}

    def text(self, value: object) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, bytes):
            return value.hex() if len(value) <= 32 else hashlib.sha256(value).hexdigest()
        if isinstance(value, tuple):
            return f"({','.join(map(self.text, value))})"
        if isinstance(value, np.dtype):
            return value.str
        if isinstance(value, type):
            return f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, Program):
            return self._remembered(value)
        raise _UnnamedError

    def _remembered(self, value: object) -> str:
        if value not in self._texts:
            self._texts[value] = (
                self._program(value) if isinstance(value, Program) else self.text(value)
            )
        return self._texts[value]

    def _program(self, program: Program) -> str:
        lines = [str(program.outputs)]
        for op, slots, params, spec in program.instructions:
            if _is_named(op):
                lines.append(f"{op.name}{slots}{self._remembered(params)}{self._remembered(spec)}")
            elif isinstance(op, Composite):
                lines.append(f"{self.text(op.body(program.specs_at(slots), params))}{slots}")
            else:
                raise _UnnamedError
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _is_named(op: Op) -> bool:
    return OPERATIONS.get(op.name) is op and (isinstance(op, Lapack) or not isinstance(op, Hosted))
