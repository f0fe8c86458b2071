"""Lowers a whole Program: which of its values go to memory, and its calls into Python."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dlplugins.compiler import loop_ir as ir
from dlplugins.compiler.lazy import Lazy
from dlplugins.compiler.lowering import control_flow, narrow_rules, rules
from dlplugins.compiler.lowering.builder import Builder, access_of, new_buffer, zeros
from dlplugins.compiler.lowering.rules import Result
from dlplugins.compiler.narrow import FLOAT16, NO_NARROW_TYPES, NarrowTypes
from dlplugins.graph.node import Params
from dlplugins.graph.op import CONSTANT, Op
from dlplugins.graph.op_types import Elementwise, Hosted, bundle, pick
from dlplugins.graph.program import Aliases, Instruction, Program
from dlplugins.graph.sizes import hint, sizes_in
from dlplugins.graph.spec import Bundle, Spec, parts_of
from dlplugins.ops import checks, indexing, ordering, products, shapes
from dlplugins.ops.linalg.native_eigh import eigensolver
from dlplugins.ops.reductions import Reduction

_LARGEST_EXPRESSION = 96
_RECOMPUTED_FROM = 65536
"""In elements. Fewer stay in cache, where storing them costs little."""
# These only move values. Any other operation on long double is left to NumPy.
_ANY_DTYPE = {CONSTANT, bundle, pick, ordering.barrier, ordering.after, ordering.contiguous}
_ANY_DTYPE |= {shapes.reshape, shapes.transpose, shapes.broadcast, shapes.select}
_ANY_DTYPE |= control_flow.RULES.keys()
# Beside these, elementwise operations and reductions compute on float16.
_ON_FLOAT16 = {products.contract, indexing.gather, indexing.scatter_set, checks.guarded}
_ON_FLOAT16 |= {
    shapes.embed,
    shapes.concatenate,
    shapes.interleave,
    shapes.windows,
    ordering.stored,
}


class Lowered(NamedTuple):
    """`arguments` are the buffers of the program's inputs, then of its outputs."""

    arguments: list[ir.Buffer]
    statements: list[ir.Statement]
    results: set[ir.Buffer]
    """The arguments that it writes."""


def lower(
    program: Program, aliases: Aliases = (), narrow: NarrowTypes = NO_NARROW_TYPES
) -> Lowered:
    """An output that has an alias is left in that input, and its own argument is not used."""
    lowering, ending = Lowering(narrow), Builder()
    inputs = [new_buffer(spec, ir.MemorySpace.ARGUMENT) for spec in program.input_specs]
    results = [new_buffer(spec, ir.MemorySpace.ARGUMENT) for spec in program.output_specs]
    arguments, outputs = [access_of(each).buffer for each in inputs + results], list(results)
    for output, taken in aliases:
        results[output] = inputs[taken]
        outputs[output] = new_buffer(program.specs_at([program.outputs[output]])[0])
        ending.copy(outputs[output], inputs[taken])
    with np.errstate(all="ignore"):
        lowering.run(program, inputs, outputs)
    written = {access_of(each).buffer for each in results}
    return Lowered(arguments, lowering.statements + ending.as_block(), written)


class _Uses:
    """What a program does with each of its values."""

    def __init__(self, program: Program) -> None:
        self._program, self.counts = program, Counter(program.outputs)
        self.stored: set[int] = set()
        """Those that something needs in memory, or may."""
        self._overwritten: set[int] = set()
        for op, slots, _, _ in program.instructions:
            # In `x * x`, the emitter computes `x` once without its going to memory.
            self.counts.update(set(slots) if isinstance(op, Elementwise) else slots)
            self.stored.update(() if isinstance(op, Elementwise | Reduction) else slots)
            if op in indexing.ROW_UPDATES:
                self._overwritten.add(self._viewed(slots[0]))

    def _viewed(self, slot: int) -> int:
        while self._program.instructions[slot][0] in shapes.VIEWS:
            slot = self._program.instructions[slot][1][0]
        return slot

    def would_be_overwritten(self, instruction: Instruction) -> bool:
        """Whether it takes rows from an array that could be changed in place once it has."""
        op, slots, _, _ = instruction
        return op is indexing.gather and self._viewed(slots[0]) in self._overwritten


class Lowering(Builder):
    def nested(
        self, program: Program, inputs: Sequence[Lazy], outputs: Sequence[Lazy]
    ) -> list[ir.Statement]:
        inner = Lowering(self.narrow)
        inner.run(program, inputs, outputs)
        return inner.statements

    def run(self, program: Program, inputs: Sequence[Lazy], outputs: Sequence[Lazy]) -> None:
        uses, targets = _Uses(program), defaultdict(list)
        for slot, target in zip(program.outputs, outputs, strict=True):
            targets[slot].append(target)

        def kept(slot: int, value: Result) -> Result:
            if not isinstance(value, Lazy):
                return value
            if uses.counts[slot] > 1:
                is_large = hint(math.prod(value.shape)) >= _RECOMPUTED_FROM
                if slot in uses.stored or slot in targets or not (is_large and value.is_cheap):
                    value = self.computed(value)
            elif _is_long(value):
                value = self.computed(value)
            for target in targets.get(slot, ()):
                self.copy(value, target)
            return value

        def lower(slot: int, instruction: Instruction, operands: list[Result]) -> Result:
            op, slots, params, spec = instruction
            value = self._lower(op, operands, list(program.specs_at(slots)), spec, params)
            if isinstance(value, Lazy) and uses.would_be_overwritten(instruction):
                value = self.in_memory(value)
            return kept(slot, value)

        program.walk(map(kept, program.input_slots, inputs), lower)

    def _lower(
        self, op: Op, operands: list[Result], specs: list[Spec], spec: Spec | Bundle, params: Params
    ) -> Result:
        arrays, keywords = [each for each in operands if isinstance(each, Lazy)], dict(params)
        exotic = {
            s.dtype for s in (spec, *specs) if isinstance(s, Spec) and not ir.is_native(s.dtype)
        }
        if exotic == {FLOAT16} and self.narrow.converts and _computes_on_float16(op):
            exotic.clear()
        if isinstance(op, Hosted) or op is eigensolver or (exotic and op not in _ANY_DTYPE):
            return self._callback(op, arrays, specs, spec, params)
        if isinstance(spec, Spec):
            if not spec.size and op is not checks.check:
                return zeros(spec)
            if op in narrow_rules.RULES:
                return narrow_rules.RULES[op](self, spec, *arrays)
            if isinstance(op, Elementwise):
                return rules.elementwise(self, op, arrays, specs, spec, params)
            if isinstance(op, Reduction):
                return rules.reduction(self, op, arrays[0], spec, keywords["axes"])
        return (control_flow.RULES.get(op) or rules.RULES[op])(self, spec, *operands, **keywords)

    def _callback(
        self, op: Op, operands: list[Lazy], specs: list[Spec], spec: Spec | Bundle, params: Params
    ) -> Result:
        several, keywords, parts = isinstance(spec, Bundle), dict(params), parts_of(spec)
        outputs = [new_buffer(part) for part in parts]

        for size in sizes_in(params):
            size.needs_value()

        def call(*arrays: ArrayLike) -> Sequence[ArrayLike]:
            result = op.evaluate(*arrays, **keywords)
            return list(result) if several else [result]

        read = [(access_of(self.dense(x)).buffer, s) for x, s in zip(operands, specs, strict=True)]
        written = [(access_of(x).buffer, s) for x, s in zip(outputs, parts, strict=True)]
        is_users = isinstance(op, Hosted) and op.is_users
        kind = ir.Routine if op is eigensolver else ir.Callback
        self.statements.append(kind(op.name, call, read, written, is_users))
        return tuple(outputs) if several else outputs[0]


def _computes_on_float16(op: Op) -> bool:
    return op in _ON_FLOAT16 or (isinstance(op, Elementwise | Reduction) and op.name != "nextafter")


def _is_long(value: Lazy) -> bool:
    return sum(1 for _ in ir.subexpressions(value.expr)) > _LARGEST_EXPRESSION
