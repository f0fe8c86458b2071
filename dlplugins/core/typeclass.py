"""The `DeepLearning` type class: what it takes for a type to be differentiable."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

C = TypeVar("C", bound=type)


class Tape(NamedTuple):
    """A forward pass: its result, and a function that takes the result's delta backward."""

    data: Any
    backward: Callable[[Any], None]


class DeepLearning(Protocol):
    """An instance of the type class. `Data` is what `forward` yields, `Delta` what flows back."""

    Data: ClassVar[object]
    Delta: ClassVar[object]
    hp: Any

    def forward(self, differentiable: Any, /) -> Tape: ...


def instance(*types: type) -> Callable[[C], C]:
    """Marks a plugin's nested class as the `DeepLearning` instance of `types` and their subclasses."""

    def mark(cls: C) -> C:
        type.__setattr__(cls, "__instance_of__", types)
        return cls

    return mark


def instance_types(cls: type) -> tuple[type, ...]:
    """The types that `cls` was marked as the instance of."""
    types: tuple[type, ...] = vars(cls).get("__instance_of__", ())
    return types
