"""The generalisations of one skeleton: the sizes that it has had, and what was made to serve them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from dlplugins.core.errors import ShapeError
from dlplugins.graph.generic import GenericProgram, Relations
from dlplugins.graph.program import Program
from dlplugins.graph.sizes import NeedsValueError
from dlplugins.graph.skeleton import Split

T = TypeVar("T")

MOST_VARIANTS = 8
_MOST_KEPT = 64
_MOST_SAMPLES = 16
_MOST_FAILURES = 4
# The hint for sizes under each bound. Code is scheduled for its class, whichever size came first.
_SIZE_CLASSES = {16: 6, 256: 64, 4096: 1024}
_LARGEST_CLASS = 16384


def class_hint(size: int) -> int:
    return next((hint for bound, hint in _SIZE_CLASSES.items() if size < bound), _LARGEST_CLASS)


class Variant(NamedTuple, Generic[T]):
    generic: GenericProgram
    made: T
    classes: list[int]
    """The class of each variable that it was made for."""


class Samples(list[Split]):
    """The last few distinct sizes for which there was no code. The latest comes last."""

    def note(self, run: Split) -> None:
        self[:] = [*(each for each in self[1 - _MOST_SAMPLES :] if each[1:] != run[1:]), run]


class Variants(Generic[T]):
    def __init__(self, samples: Samples | None = None) -> None:
        self.samples = Samples() if samples is None else samples
        self.all: list[Variant[T]] = []
        self.failures: list[str] = []
        """Why each attempt to generalise failed."""

    @property
    def can_grow(self) -> bool:
        return len(self.samples) > 1 and len(self.failures) < _MOST_FAILURES

    def fitting(self, run: Split) -> Iterator[tuple[Variant[T], list[int]]]:
        """Each that a run fits, newest first, with the values of its variables."""
        for variant in self.all:
            if (values := variant.generic.values_for(run)) is not None:
                yield variant, values

    def add(
        self,
        program: Program,
        make: Callable[[GenericProgram], T],
        serves: Callable[[T, Sequence[int]], object],
        usual: Callable[[np.ndarray], int] = np.max,
    ) -> Variant[T] | None:
        """Generalises the latest sample's program. `usual` picks the size to schedule for.

        Whatever stops that is only noted: code for the exact sizes will report a real mistake.
        """
        try:
            with np.errstate(all="ignore"):
                variant = self._made(Relations(program, self.samples), make, serves, usual)
        except Exception as error:
            self.failures.append(f"{type(error).__name__}: {error}")
            return None
        self.all = [variant, *self.all[: _MOST_KEPT - 1]] if variant else self.all
        return variant

    def _made(
        self,
        relations: Relations,
        make: Callable[[GenericProgram], T],
        serves: Callable[[T, Sequence[int]], object],
        usual: Callable[[np.ndarray], int],
    ) -> Variant[T] | None:
        def by_class(sizes: np.ndarray) -> int:
            return class_hint(usual(sizes))

        def own(sizes: np.ndarray) -> int:
            return int(sizes[-1])

        # At its class's hint an image may be too small for the network, or a guard go the other way.
        hint_for = by_class
        while origins := relations.variables:
            try:
                generic = GenericProgram(relations, hint_for)
                values = generic.values_for(relations.own)
                if values is not None and generic.guards_hold(values):
                    made = make(generic)
                    if serves(made, values):
                        return Variant(
                            generic, made, [by_class(relations.samples[x]) for x in origins]
                        )
                if hint_for is own:
                    raise ShapeError("These sizes do not meet what was assumed of them.")
            except NeedsValueError as error:
                relations.fix([origins[at] for at in error.size.variables])
                if not relations.variables:
                    raise
                continue
            except ShapeError:
                if hint_for is own:
                    raise
            hint_for = own
        return None
