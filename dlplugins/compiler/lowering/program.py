"""Walks a program, and the bodies of its loops and branches."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dlplugins.compiler.lazy import Lazy
from dlplugins.compiler.loop_ir import (
    Buffer,
    Callback,
    Expr,
    Loop,
    MemorySpace,
    Slice,
    is_native,
    subexpressions,
)
from dlplugins.compiler.lowering import rules
from dlplugins.compiler.lowering.builder import Builder, access_of, applied, new_buffer, zeros
from dlplugins.graph.op import CONSTANT, INPUT, Op
from dlplugins.graph.op_types import Elementwise, Hosted, bundle, pick
from dlplugins.graph.program import Program
from dlplugins.graph.spec import Bundle, Spec
from dlplugins.ops import branches, checks, loops, shapes
from dlplugins.ops.reductions import Reduction

_LARGEST_EXPRESSION = 96
# These only move values. Any other operation on float16 or long double is left to NumPy.
_ANY_DTYPE = {CONSTANT, bundle, pick, loops.scan_op, branches.cond_op}
_ANY_DTYPE |= {shapes.reshape, shapes.transpose, shapes.broadcast, shapes.select}


class Lowered(NamedTuple):
    """`arguments` are the buffers of the program's inputs, then of its outputs."""

    arguments: list[Buffer]
    steps: list[Any]


def lower(program: Program) -> Lowered:
    lowering = _Lowering()
    inputs = [new_buffer(spec, MemorySpace.ARGUMENT) for spec in program.input_specs]
    outputs = [new_buffer(spec, MemorySpace.ARGUMENT) for spec in program.output_specs]
    with np.errstate(all="ignore"):
        lowering.run(program, inputs, outputs)
    return Lowered([access_of(each).buffer for each in inputs + outputs], lowering.steps)


class _Lowering(Builder):
    def run(self, program: Program, inputs: Sequence[Lazy], outputs: Sequence[Lazy]) -> None:
        uses = Counter(
            slot for op, slots, _, _ in program.instructions for slot in _counted_once(op, slots)
        )
        uses.update(program.outputs)
        given = iter(inputs)
        values: list[Any] = []
        for slot, (op, slots, params, spec) in enumerate(program.instructions):
            specs = [program.instructions[each][3] for each in slots]
            operands = [values[each] for each in slots]
            value = (
                next(given) if op is INPUT else self._lower(op, operands, specs, spec, dict(params))
            )
            if isinstance(value, Lazy) and (uses[slot] > 1 or _is_large(value.expr)):
                value = self.computed(value)
            values.append(value)
        for slot, target in zip(program.outputs, outputs, strict=True):
            self.copy(values[slot], target)

    def _lower(self, op: Op, operands: list[Any], specs: list[Any], spec: Any, params: Any) -> Any:
        is_exotic = any(
            isinstance(each, Spec) and not is_native(each.dtype) for each in (spec, *specs)
        )
        if isinstance(op, Hosted) or (is_exotic and op not in _ANY_DTYPE):
            return self._callback(op, operands, specs, spec, params)
        if isinstance(spec, Spec) and not spec.size and op is not checks.check:
            return zeros(spec)
        if isinstance(op, Elementwise):
            return rules.elementwise(self, op, operands, specs, spec, params)
        if isinstance(op, Reduction):
            return rules.reduction(self, op, operands[0], spec, params["axes"])
        if op in (loops.scan_op, branches.cond_op):
            return (self.scan if op is loops.scan_op else self.cond)(spec, *operands, **params)
        return rules.RULES[op](self, spec, *operands, **params)

    def _callback(
        self, op: Op, operands: list[Lazy], specs: list[Spec], spec: Any, params: Any
    ) -> Any:
        several = isinstance(spec, Bundle)
        parts = spec.parts if several else [spec]
        outputs = [new_buffer(part) for part in parts]

        def call(*arrays: Any) -> Any:
            result = op.evaluate(*arrays, **params)
            return result if several else [result]

        inputs = [access_of(self.dense(operand)).buffer for operand in operands]
        written = [
            (access_of(output).buffer, part) for output, part in zip(outputs, parts, strict=True)
        ]
        read, is_users = (
            list(zip(inputs, specs, strict=True)),
            isinstance(op, Hosted) and op.is_users,
        )
        self.steps.append(Callback(op.name, call, read, written, is_users))
        return tuple(outputs) if several else outputs[0]

    def cond(self, spec: Bundle, test: Lazy, *operands: Lazy, **sides: Program) -> tuple[Lazy, ...]:
        inputs, outputs = list(map(self.computed, operands)), list(map(new_buffer, spec.parts))
        test = self.in_memory(test)
        guards = [test, self.in_memory(Lazy((), applied("invert", test.expr)))]
        for guard, side in zip(guards, (sides["then"], sides["otherwise"]), strict=True):
            inner = _Lowering()
            inner.run(side, inputs, outputs)
            self.steps.append(Loop(1, body=inner.steps, guard=access_of(guard).buffer))
        return tuple(outputs)

    def scan(
        self,
        spec: Any,
        *operands: Lazy,
        body: Program,
        carries: int,
        sequences: int,
        length: int,
        reverse: bool,
    ) -> tuple[Lazy, ...]:
        loop = Loop(length)
        walk = (length - 1, -1, length) if reverse else (0, 1, length)

        def moving(stack: Lazy, first: int, direction: int, slots: int) -> Lazy:
            step = new_buffer(Spec(stack.shape[1:], stack.expr.dtype), MemorySpace.SLICE)
            buffer = access_of(step).buffer
            loop.slices.append(
                Slice(buffer, access_of(stack).buffer, buffer.size, first, direction, slots)
            )
            return step

        def slot(pair: Lazy, at: int) -> Lazy:
            one = pair.selected(shapes.along(pair.shape, 0, range(at, at + 1)))
            return one.permuted(tuple(range(1, len(pair.shape))))

        # Each carry has two slots that swap roles, so a step never writes what it reads.
        # A single number is copied instead, which lets it stay in a register.
        held: list[tuple[Lazy, Lazy, Lazy]] = []  # As a step reads it, writes it, and leaves it.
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
        inputs = [
            *(now for now, _, _ in held),
            *(moving(self.dense(x), *walk) for x in operands[carries : carries + sequences]),
            *map(self.computed, operands[carries + sequences :]),
        ]
        outputs = [following for _, following, _ in held] + [moving(s, *walk) for s in stacks]
        self.steps += starting.as_block()
        if length:
            inner = _Lowering()
            inner.run(body, inputs, outputs)
            loop.body = inner.steps + ending.as_block()
            self.steps.append(loop)
        self.steps += leaving.as_block()
        return (*(last for _, _, last in held), *stacks)


def _counted_once(op: Op, slots: Sequence[int]) -> Iterable[int]:
    """In `x * x`, the emitter computes `x` once without its going to memory."""
    return set(slots) if isinstance(op, Elementwise) else slots


def _is_large(expr: Expr) -> bool:
    return sum(1 for _ in subexpressions(expr)) > _LARGEST_EXPRESSION
