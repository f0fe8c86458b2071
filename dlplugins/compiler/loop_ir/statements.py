"""What a program is a list of: stages, loops around them, and calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from numpy.typing import ArrayLike

from dlplugins.compiler.loop_ir.expressions import (
    Buffer,
)
from dlplugins.compiler.loop_ir.stages import Stage
from dlplugins.graph.spec import Spec

# What a loop holds: statements at first, and later whatever a backend schedules them as.
Item = TypeVar("Item")
_Other = TypeVar("_Other")


class Slice(NamedTuple):
    """At turn `t`, `buffer` starts at `(first + t // period * direction) % slots * stride` in
    `parent`, which may be an earlier slice of the same loop.
    """

    buffer: Buffer
    parent: Buffer
    stride: int
    first: int
    direction: int
    slots: int
    period: int = 1


@dataclass
class Loop(Generic[Item]):
    """Statements that run `length` times.

    With a `guard`, they run only if that boolean is true, or only as often as that integer says.
    """

    length: int
    slices: list[Slice] = field(default_factory=list)
    body: list[Item] = field(default_factory=list)
    guard: Buffer | None = None
    parallel: bool = False
    """Whether its turns may run at once, on several threads."""
    is_while: bool = False
    """Whether it runs until its guard is false or a check fails. `length` is then only a guess."""

    def with_body(self, body: list[_Other]) -> "Loop[_Other]":
        return Loop(self.length, self.slices, body, self.guard, self.parallel, self.is_while)

    def written(self) -> list[Buffer]:
        return []

    def buffers(self) -> list[Buffer]:
        """The buffers that the loop itself uses, apart from its body."""
        return [each for each in (self.guard, *(piece.parent for piece in self.slices)) if each]


class CustomCall(ABC):
    """A call that passes order by the buffers that it uses, but do not look into."""

    @abstractmethod
    def buffers(self) -> list[Buffer]: ...

    @abstractmethod
    def written(self) -> list[Buffer]: ...

    def renamed(self, names: Mapping[Buffer, Buffer]) -> "CustomCall":
        """With other buffers in place of some."""
        raise NotImplementedError


@dataclass
class Barrier(CustomCall):
    """No statement is scheduled across it, and what reads `held` after it fuses with none before."""

    held: list[Buffer]

    def buffers(self) -> list[Buffer]:
        return self.held

    def written(self) -> list[Buffer]:
        return self.held

    def renamed(self, names: Mapping[Buffer, Buffer]) -> "Barrier":
        return Barrier([names.get(buffer, buffer) for buffer in self.held])


@dataclass
class Callback(CustomCall):
    """A call into Python, from and to buffers in C order."""

    name: str
    function: Callable[..., Sequence[ArrayLike]]
    inputs: list[tuple[Buffer, Spec]]
    outputs: list[tuple[Buffer, Spec]]
    is_users: bool
    """Whether it is the user's own code, and not NumPy standing in for a kernel."""

    def buffers(self) -> list[Buffer]:
        return [buffer for buffer, _ in self.inputs + self.outputs]

    def written(self) -> list[Buffer]:
        return [buffer for buffer, _ in self.outputs]

    def renamed(self, names: Mapping[Buffer, Buffer]) -> "Callback":
        inputs, outputs = (
            [(names.get(buffer, buffer), spec) for buffer, spec in side]
            for side in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs)


class Routine(Callback):
    """A call, like that, into code that the backend writes by hand for this `name`."""


Statement = Stage | CustomCall | Loop["Statement"]


def walk(statements: Iterable[Item]) -> Iterator[Item]:
    """Statements at every depth, in order, with each loop before its body."""
    for statement in statements:
        yield statement
        if isinstance(statement, Loop):
            yield from walk(statement.body)
