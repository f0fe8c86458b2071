"""Jobs that differ only in their sizes, and the native code that they share."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dlplugins.graph.cell import within
from dlplugins.graph.generic import GenericProgram
from dlplugins.graph.node import Node
from dlplugins.graph.op import CONSTANT, Op
from dlplugins.graph.program import Program
from dlplugins.graph.sizes import evaluator
from dlplugins.graph.skeleton import Split
from dlplugins.graph.spec import Spec, Value, spec_of
from dlplugins.graph.variants import Samples, Variant, Variants, class_hint
from dlplugins.runtime.native_call import Body, NativeCall
from dlplugins.runtime.policy import Tally, Usage, seconds_lost

if TYPE_CHECKING:
    from dlplugins.runtime.job import Job

# While a body is traced for sizes that vary: its program, and the one to run in its place.
standing_in: ContextVar[tuple[Program, Program] | None] = ContextVar("standing_in", default=None)


class _Given(Op):
    """In the place of a constant that has become an argument."""

    def evaluate(self, argument: Node) -> Node:
        return argument


_given = _Given("given", listed=False)


@dataclass
class Budget:
    """The seconds that may yet be lost, before better code has been earned."""

    left: float


class SizedCall:
    """A call whose sizes vary, with those of one job filled in."""

    def __init__(
        self, variant: Variant[NativeCall], values: list[int], table: np.ndarray, program: Program
    ) -> None:
        self.call, self.values = variant.made, values
        self.assumptions, self.domains = self.call.assumptions, self.call.domains
        self.traced, self.backend = self.call.traced, self.call.backend
        size_of = evaluator(values)
        self._outputs = [(tuple(map(size_of, x.shape)), x.dtype) for x in self.traced.results]
        lifted = (program.instructions[slot][2] for slot in variant.generic.lifted)
        self._table, self.lifted = table, [CONSTANT.evaluate(**dict(params)) for params in lifted]
        self.classes = list(map(class_hint, values))
        self.is_in_class = self.classes == variant.classes
        self.budget, self.loss = Budget(1.0), 0.0

    def __call__(self, arguments: Sequence[Value]) -> list[Value] | None:
        self.budget.left -= self.loss
        return self.call([self._table, *arguments, *self.lifted], self._outputs)


class Family:
    """The jobs that have one skeleton and one purpose, on the same cells."""

    def __init__(self, samples: Samples) -> None:
        self.variants: Variants[NativeCall] = Variants(samples)
        self.tally = Tally(runs=1)  # It is made at the second of its sizes.
        self.exact = 0
        """How many of its jobs have earned code of their own, though they could share."""
        self._budgets: dict[tuple[int, ...], Budget] = {}
        """For each class of sizes that is served by code for another."""

    def call_for(self, run: Split, usage: Usage) -> SizedCall | None:
        """Code for the run's own class of sizes if there is any, or else the newest that serves."""
        assert usage.program is not None
        found: SizedCall | None = None
        for variant, values in self.variants.fitting(run):
            call = variant.made
            sizes = call.assumptions.hold() and call.size_table(values)
            if not sizes:
                continue
            sized = SizedCall(variant, values, sizes.table, usage.program)
            sized.budget = Budget(usage.compiling_seconds)
            sized.loss = seconds_lost(sizes.work, sized.is_in_class)
            if sized.is_in_class:
                return sized
            sized.budget = self._budgets.setdefault(tuple(sized.classes), sized.budget)
            found = found or sized
        return found

    def compile(
        self, job: "Job", body: Body, arguments: Sequence[Value], is_for_its_class: bool
    ) -> NativeCall | None:
        """For the latest sample, which is the job's."""
        program = job.usage.program
        assert program is not None

        def make(generic: GenericProgram) -> NativeCall:
            call = job.trace_with(*_on_generic(job, body, arguments, generic), generic.env)
            call.compile()
            return call

        usual: Callable[[np.ndarray], int] = (
            (lambda sizes: sizes[-1]) if is_for_its_class else np.max
        )
        variant = self.variants.add(program, make, NativeCall.size_table, usual)
        self._budgets.clear()
        return variant.made if variant else None


def _on_generic(
    job: "Job", body: Body, arguments: Sequence[Value], generic: GenericProgram
) -> tuple[Body, list[Spec]]:
    """The body, running the generic program, and the specs of its arguments and lifted constants."""
    exact, instructions = job.usage.program, list(generic.program.instructions)
    assert exact is not None
    pairs = zip(generic.program.input_specs, job.sources, strict=False)
    specs = [spec for spec, source in pairs if source is None]
    specs += map(spec_of, arguments[len(specs) :])

    def traced(placeholders: Sequence[Value]) -> Sequence[Value | None]:
        for slot, argument in zip(generic.lifted, placeholders[len(specs) :], strict=True):
            instructions[slot] = (_given, (), (("argument", argument),), instructions[slot][3])
        program = Program(tuple(instructions), exact.outputs)
        return within(standing_in, (exact, program), body, placeholders[: len(specs)])

    return traced, [*specs, *generic.program.specs_at(generic.lifted)]
