"""Infers a composite's spec for sizes that it has not met, without tracing its body for each."""

import threading

from dlplugins.core.caches import RecentlyUsed
from dlplugins.graph.generic import spec_at
from dlplugins.graph.node import Params
from dlplugins.graph.op import INPUT, Op
from dlplugins.graph.program import Instruction, Program
from dlplugins.graph.sizes import evaluator, varies
from dlplugins.graph.skeleton import split
from dlplugins.graph.spec import Spec
from dlplugins.graph.variants import MOST_VARIANTS, Variants

_TRACED_FIRST = 8
"""A model of fixed sizes has a few for each operation, and needs their bodies in any case."""
_MOST_SKELETONS = 64


class GenericInference:
    """It changes nothing but the time, so threads need not wait for it."""

    def __init__(self, op: Op) -> None:
        self._op, self._lock = op, threading.Lock()
        self._known: RecentlyUsed[Variants[None]] = RecentlyUsed(_MOST_SKELETONS)

    def spec(self, specs: tuple[Spec, ...], params: Params) -> Spec | None:
        """None leaves it to the body, which also names any mistake."""
        if self._op.is_traced_for_shapes or not self._lock.acquire(blocking=False):
            return None
        try:
            return self._inferred(specs, params)
        finally:
            self._lock.release()

    def _inferred(self, specs: tuple[Spec, ...], params: Params) -> Spec | None:
        if any(type(spec) is not Spec for spec in specs) or any(
            isinstance(x, Program) for _, x in params
        ):
            return None
        inputs: list[Instruction] = [(INPUT, (), (), spec) for spec in specs]
        own = (self._op, tuple(range(len(specs))), params, specs[0])
        program = Program((*inputs, own), (len(specs),))
        run = split(program)
        if varies(*run.sizes):
            return None
        variants = self._known.get(run.skeleton, Variants)
        for variant, values in variants.fitting(run):
            if variant.generic.guards_hold(values):
                return spec_at(variant.generic.program.output_specs[0], evaluator(values))
        variants.samples.note(run)
        is_due = len(variants.samples) >= _TRACED_FIRST and len(variants.all) < MOST_VARIANTS
        if is_due and variants.can_grow:
            variants.add(program, lambda generic: None, lambda made, values: True)
            del variants.samples[:]
        return None
