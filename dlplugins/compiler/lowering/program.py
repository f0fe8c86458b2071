"""Lowers a whole Program, with the bodies of its loops and branches, and its calls into Python."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dlplugins.compiler import loop_ir as ir
from dlplugins.compiler.lazy import Lazy
from dlplugins.compiler.lowering import rules
from dlplugins.compiler.lowering.builder import Builder, access_of, applied, new_buffer, zeros
from dlplugins.compiler.lowering.rules import Result
from dlplugins.graph.node import Params
from dlplugins.graph.op import CONSTANT, Op
from dlplugins.graph.op_types import Elementwise, Hosted, bundle, pick
from dlplugins.graph.program import Instruction, Program
from dlplugins.graph.sizes import sizes_in
from dlplugins.graph.spans import span
from dlplugins.graph.spec import Bundle, Spec, parts_of
from dlplugins.ops import branches, checks, loops, shapes
from dlplugins.ops.reductions import Reduction

_LARGEST_EXPRESSION = 96
# These only move values. Any other operation on float16 or long double is left to NumPy.
_ANY_DTYPE = {CONSTANT, bundle, pick, loops.scan_op, branches.cond_op}
_ANY_DTYPE |= {shapes.reshape, shapes.transpose, shapes.broadcast, shapes.select}


class Lowered(NamedTuple):
    """`arguments` are the buffers of the program's inputs, then of its outputs."""

    arguments: list[ir.Buffer]
    statements: list[ir.Statement]


def lower(program: Program) -> Lowered:
    lowering = _Lowering()
    inputs = [new_buffer(spec, ir.MemorySpace.ARGUMENT) for spec in program.input_specs]
    outputs = [new_buffer(spec, ir.MemorySpace.ARGUMENT) for spec in program.output_specs]
    with np.errstate(all="ignore"):
        lowering.run(program, inputs, outputs)
    return Lowered([access_of(each).buffer for each in inputs + outputs], lowering.statements)


class _Lowering(Builder):
    def run(self, program: Program, inputs: Sequence[Lazy], outputs: Sequence[Lazy]) -> None:
        uses = Counter(program.outputs)
        for op, slots, _, _ in program.instructions:
            # In `x * x`, the emitter computes `x` once without its going to memory.
            uses.update(set(slots) if isinstance(op, Elementwise) else slots)

        def kept(slot: int, value: Result) -> Result:
            if isinstance(value, Lazy) and (uses[slot] > 1 or _is_large(value)):
                return self.computed(value)
            return value

        def lower(slot: int, instruction: Instruction, operands: list[Result]) -> Result:
            op, slots, params, spec = instruction
            specs = list(program.specs_at(slots))
            return kept(slot, self._lower(op, operands, specs, spec, params))

        values = program.walk(map(kept, program.input_slots, inputs), lower)
        for slot, target in zip(program.outputs, outputs, strict=True):
            value = values[slot]
            assert isinstance(value, Lazy)
            self.copy(value, target)

    def _lower(
        self, op: Op, operands: list[Result], specs: list[Spec], spec: Spec | Bundle, params: Params
    ) -> Result:
        arrays, keywords = [each for each in operands if isinstance(each, Lazy)], dict(params)
        is_exotic = any(isinstance(s, Spec) and not ir.is_native(s.dtype) for s in (spec, *specs))
        if isinstance(op, Hosted) or (is_exotic and op not in _ANY_DTYPE):
            return self._callback(op, arrays, specs, spec, params)
        if isinstance(spec, Spec):
            if not spec.size and op is not checks.check:
                return zeros(spec)
            if isinstance(op, Elementwise):
                return rules.elementwise(self, op, arrays, specs, spec, params)
            if isinstance(op, Reduction):
                return rules.reduction(self, op, arrays[0], spec, keywords["axes"])
        return (_CONTROL_FLOW.get(op) or rules.RULES[op])(self, spec, *operands, **keywords)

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
        self.statements.append(ir.Callback(op.name, call, read, written, is_users))
        return tuple(outputs) if several else outputs[0]

    def cond(self, spec: Bundle, test: Lazy, *operands: Lazy, **sides: Program) -> tuple[Lazy, ...]:
        inputs, outputs = list(map(self.computed, operands)), list(map(new_buffer, spec.parts))
        test = self.in_memory(test)
        guards = [test, self.in_memory(Lazy((), applied("invert", test.expr)))]
        for guard, side in zip(guards, (sides["then"], sides["otherwise"]), strict=True):
            inner = _Lowering()
            inner.run(side, inputs, outputs)
            self.statements.append(ir.Loop(1, body=inner.statements, guard=access_of(guard).buffer))
        return tuple(outputs)

    def scan(
        self,
        spec: Bundle,
        *operands: Lazy,
        body: Program,
        carries: int,
        sequences: int,
        length: int,
        reverse: bool,
    ) -> tuple[Lazy, ...]:
        loop: ir.Loop[ir.Statement] = ir.Loop(length)
        order = (length - 1, -1, length) if reverse else (0, 1, length)

        def moving(stack: Lazy, first: int, direction: int, slots: int) -> Lazy:
            row = new_buffer(Spec(stack.shape[1:], stack.expr.dtype), ir.MemorySpace.SLICE)
            buffer, parent = access_of(row).buffer, access_of(stack).buffer
            loop.slices.append(ir.Slice(buffer, parent, buffer.size, first, direction, slots))
            return row

        def slot(pair: Lazy, at: int) -> Lazy:
            one = pair.selected(shapes.along(pair.shape, 0, span(at, 1)))
            return one.permuted(tuple(range(1, len(pair.shape))))

        # Each carry has two slots that swap roles, so a turn never writes what it reads.
        # A single number is copied instead, which lets it stay in a register.
        held: list[tuple[Lazy, Lazy, Lazy]] = []  # As a turn reads it, writes it, and leaves it.
        starting, ending, leaving = _Lowering(), _Lowering(), _Lowering()
        for start, part in zip(operands, spec.parts[:carries], strict=False):
            if part.size == 1:
                now, following, last = (new_buffer(part) for _ in range(3))
                starting.copy(self.computed(start), now)
                ending.copy(following, now)
                leaving.copy(now, last)
                held.append((now, following, last))
            else:
                pair = new_buffer(Spec((2, *part.shape), part.dtype))
                self.copy(start, slot(pair, 0))
                held.append((moving(pair, 0, 1, 2), moving(pair, 1, 1, 2), slot(pair, length % 2)))
        stacks = [new_buffer(each) for each in spec.parts[carries:]]
        inputs = [now for now, _, _ in held]
        inputs += [moving(self.dense(x), *order) for x in operands[carries : carries + sequences]]
        inputs += map(self.computed, operands[carries + sequences :])
        outputs = [following for _, following, _ in held] + [moving(s, *order) for s in stacks]
        self.statements += starting.as_block()
        if length:
            inner = _Lowering()
            inner.run(body, inputs, outputs)
            loop.body = inner.statements + ending.as_block()
            self.statements.append(loop)
        self.statements += leaving.as_block()
        return (*(last for _, _, last in held), *stacks)


_CONTROL_FLOW: dict[Op, Callable[..., Result]] = {
    loops.scan_op: _Lowering.scan,
    branches.cond_op: _Lowering.cond,
}


def _is_large(value: Lazy) -> bool:
    return sum(1 for _ in ir.subexpressions(value.expr)) > _LARGEST_EXPRESSION
