"""What the runtime asks of a backend. A new one subclasses `Backend`, and a plugin selects it."""

import itertools
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.cell import Cell
from dlplugins.graph.locking import Domain
from dlplugins.graph.program import Aliases, Program
from dlplugins.graph.sizes import ShapeEnv
from dlplugins.graph.spec import Spec, Value

E = TypeVar("E")
Values = Sequence[object]
"""Numbers and arrays, which may lie on a GPU."""
Arrays = Sequence[Array]
Cached = Callable[[Hashable, Callable[[], E]], E]
"""`cached(key, make)` gives what `make` gave for that key, in any context."""

IMPORTED_AT = time.time()

COMPILING = threading.RLock()
"""Held while machine code is made or freed. Nothing that holds it takes another lock."""
if hasattr(os, "register_at_fork"):
    _release = COMPILING.release
    os.register_at_fork(before=COMPILING.acquire, after_in_parent=_release, after_in_child=_release)


class CellUses(NamedTuple):
    """What a backend that `shares_cells` is told of them, by position among inputs and outputs."""

    aliases: Aliases = ()
    """The cells that are written where they lie."""
    steady: tuple[int, ...] = ()
    """The cells that seldom change between runs, so that work on them alone is worth keeping."""
    undoes: bool = False
    """Whether a run that stops early may leave a cell changed."""
    halved: tuple[int, ...] = ()
    """The steady cells that bfloat16 holds exactly."""


PLAIN_CELLS = CellUses()


class Traced(NamedTuple):
    """A program that takes arguments and then `reads`, and gives `results`, `writes` and a check."""

    program: Program
    arguments: int
    reads: list[Cell]
    results: list[Spec]
    writes: dict[Cell, Spec]
    options: Hashable
    """What `Backend.options` gave."""
    env: ShapeEnv | None = None
    """Its variables, if any of its sizes vary."""
    cells: CellUses = PLAIN_CELLS

    @property
    def in_place(self) -> dict[Cell, int]:
        """The position in `reads` of each cell that has an alias."""
        return {
            self.reads[at - self.arguments]: at - self.arguments for _, at in self.cells.aliases
        }


_versions = itertools.count(1)


def new_version() -> Array:
    """Of some steady cells' values. No two are alike, since contexts share executables."""
    return np.array(next(_versions))


class SizeTable(NamedTuple):
    """What code whose sizes vary is given first, at a call with certain ones."""

    table: Array
    nbytes: int
    """Of its temporaries."""
    work: int
    """In multiply-adds."""


class Binding(NamedTuple):
    """Code for the cells as they lie now. `run` takes arguments, `before`, results and `after`.

    With steady cells, their version follows. With aliases, a function comes last, which is given
    the native call to make at one stroke with whatever must follow it.
    """

    run: Callable[[tuple[Any, ...]], int]
    before: Arrays
    after: Arrays
    spares: Sequence[Any]
    """The buffers that it writes."""
    can_commit: bool = True
    """If not, it must be run on copies."""


class Backend(ABC, Generic[E]):
    """Compiles programs into executables of type `E`, and runs those on cells."""

    takes_gpu_arrays: ClassVar[bool] = False
    shares_cells: ClassVar[bool] = True
    """Whether its code can write a cell in place, and keep what it derives from one."""
    varies_sizes: ClassVar[bool] = False
    """Whether its code can take sizes at each call."""
    reads_narrow_cells: ClassVar[bool] = False
    """Whether its code can read a weight that is stored in few bits."""
    eager_programs: ClassVar[int] = 0
    """How many programs a context should compile at their first run."""
    domain: ClassVar[Domain | None] = None
    """If it runs one program at a time: the domain that all of its contexts share."""

    passed: Callable[[Values], Iterable[Any]]
    """Arguments, in the form that its executables take."""

    def options(self) -> Hashable:
        """Whatever besides the program decides the code. It is read while tracing."""
        return None

    def resident(self, value: Value) -> Any:
        """An argument that never changes, in the form that is quickest to pass again and again."""
        return value

    def pending(self, cell: Cell) -> Any:
        """A cell's value in the current transaction, for `run_on_copies`."""
        return cell.read()

    def note_interpreted(self, reason: str) -> None:
        """Hears of work that the interpreter does in its place."""

    def size_table(self, code: E, values: Sequence[int]) -> SizeTable | None:
        """For those values of the variables, if the code serves them."""
        return None

    @abstractmethod
    def compile(self, traced: Traced, cached: Cached[E]) -> E: ...

    @abstractmethod
    def bind(self, code: E, traced: Traced) -> Binding:
        """Moves the cells to its device."""

    @abstractmethod
    def run_on_copies(
        self, code: E, traced: Traced, arguments: Values, reads: Values, results: Arrays
    ) -> list[Any] | None:
        """New arrays for the cells that it writes, unless a check failed."""

    @abstractmethod
    def describe(
        self, traced: Traced, sizes: Sequence[int], arguments: Values | None
    ) -> tuple[str, Iterator[str]]:
        """Its device, and lines on its kernels. Given arguments it times them, to no other effect.

        `sizes` are the values of its variables.
        """
