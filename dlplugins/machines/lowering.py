"""Turns a program of primitives into stages.

Elementwise work and views stay lazy. A value goes to memory only when it is used twice, is
repeated by broadcasting, or feeds a product.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dlplugins.graph.kinds import Elementwise, Hosted, bundle, pick
from dlplugins.graph.op import CONSTANT, INPUT, Op
from dlplugins.graph.program import Program
from dlplugins.graph.spec import BOOL, FLOAT64, INT64, Bundle, DType, Shape, Spec
from dlplugins.machines.kernel import (
    COUNTER,
    STATUS,
    Access,
    Apply,
    Buffer,
    Callback,
    Expr,
    Home,
    Literal,
    Loop,
    Slice,
    Stage,
    Store,
    Total,
    Write,
    accesses,
    converted,
    dense_strides,
    is_native,
    literal,
    subexpressions,
)
from dlplugins.machines.lazy import Lazy
from dlplugins.ops import assignment, branches, checks, indexing, loops, products, shapes
from dlplugins.ops.reductions import Axes, Reduction
from dlplugins.ops.shapes import Region

_LARGEST_EXPRESSION = 96
_SHORT_SUM = 64


class Lowered(NamedTuple):
    """`arguments` are the buffers of the program's inputs, then of its outputs."""

    arguments: list[Buffer]
    steps: list[Any]


def lower(program: Program) -> Lowered:
    lowering = _Lowering()
    inputs = [_stored(spec, Home.ARGUMENT) for spec in program.input_specs]
    outputs = [_stored(spec, Home.ARGUMENT) for spec in program.output_specs]
    with np.errstate(all="ignore"):
        lowering.run(program, inputs, outputs)
    return Lowered([_access(each).buffer for each in inputs + outputs], lowering.steps)


def _stored(spec: Spec, home: Home = Home.ARENA, order: Sequence[int] | None = None) -> Lazy:
    """A new buffer, as a value."""
    buffer = Buffer(spec.size, spec.dtype, home)
    return Lazy(spec.shape, Access(buffer, 0, dense_strides(spec.shape, order)))


def _access(value: Lazy) -> Access:
    assert isinstance(value.expr, Access)
    return value.expr


def _zeros(spec: Spec) -> Lazy:
    return Lazy(spec.shape, literal(0, spec.dtype))


def _positions(shape: Shape) -> Lazy:
    return Lazy(shape, Access(COUNTER, 0, dense_strides(shape)))


def _apply(function: str, *operands: Expr, dtype: DType = BOOL) -> Apply:
    return Apply(function, operands, dtype)


class _Lowering:
    def __init__(self) -> None:
        self.steps: list[Any] = []

    def run(self, program: Program, inputs: Sequence[Lazy], outputs: Sequence[Lazy]) -> None:
        uses = Counter(slot for _, slots, _, _ in program.instructions for slot in slots)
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
            return _zeros(spec)
        if isinstance(op, Elementwise):
            return self._elementwise(op, operands, specs, spec, params)
        if isinstance(op, Reduction):
            return self._reduce(op, operands[0], spec, params["axes"])
        return _RULES[op](self, spec, *operands, **params)

    def _callback(
        self, op: Op, operands: list[Lazy], specs: list[Spec], spec: Any, params: Any
    ) -> Any:
        several = isinstance(spec, Bundle)
        parts = spec.parts if several else [spec]
        outputs = [_stored(part) for part in parts]

        def call(*arrays: Any) -> Any:
            result = op.evaluate(*arrays, **params)
            return result if several else [result]

        inputs = [_access(self._dense(operand)).buffer for operand in operands]
        written = [
            (_access(output).buffer, part) for output, part in zip(outputs, parts, strict=True)
        ]
        self.steps.append(Callback(op.name, call, list(zip(inputs, specs, strict=True)), written))
        return tuple(outputs) if several else outputs[0]

    def emit(self, stage: Stage) -> None:
        if stage.outputs:
            self.steps.append(stage)

    def as_block(self) -> list[Loop]:
        """Its steps as a unit, which nothing outside fuses with."""
        return [Loop(1, body=self.steps)] if self.steps else []

    def copy(self, value: Lazy, target: Lazy, mode: Write = Write.SET) -> None:
        self.emit(Stage(value.shape, (Store(_access(target), value.expr, mode),)))

    def in_memory(self, value: Lazy, order: Sequence[int] | None = None) -> Lazy:
        target = _stored(Spec(value.shape, value.expr.dtype), order=order)
        self.copy(value, target)
        return target

    def computed(self, value: Lazy) -> Lazy:
        return value if value.is_free else self.in_memory(value, value.natural_order())

    def addressable(self, value: Lazy) -> Lazy:
        """The value as a plain strided access."""
        if (
            isinstance(value.expr, Access)
            and not value.expr.via
            and value.expr.buffer is not COUNTER
        ):
            return value
        return self.in_memory(value, value.natural_order())

    def stretched(self, value: Lazy, shape: Shape) -> Lazy:
        repeats = math.prod(shape) > math.prod(value.shape)
        return (self.computed(value) if repeats else value).broadcast(shape)

    def fail_if(self, shape: Shape, condition: Expr) -> None:
        self.copy(
            Lazy(shape, condition), Lazy(shape, Access(STATUS, 0, (0,) * len(shape))), Write.FLAG
        )

    def _elementwise(
        self, op: Elementwise, operands: list[Lazy], specs: list[Spec], spec: Spec, params: Any
    ) -> Lazy:
        dtypes = op.dtypes(*specs, **params)[:-1]
        arguments = []
        for operand, own, dtype in zip(operands, specs, dtypes, strict=True):
            if own.weak and own.dtype.kind == "i" and dtype.kind in "iu" and dtype != INT64:
                self._require_fit(operand, dtype)
            arguments.append(converted(self.stretched(operand, spec.shape).expr, dtype))
        if op.name in ("astype", "stop_gradient"):
            return Lazy(spec.shape, arguments[0])
        if op.name == "power" and spec.dtype.kind == "i":
            self.fail_if(spec.shape, _apply("less", arguments[1], literal(0, spec.dtype)))
        return Lazy(spec.shape, Apply(op.name, tuple(arguments), spec.dtype))

    def _require_fit(self, number: Lazy, dtype: DType) -> None:
        """NumPy never wraps a Python integer to fit, so the interpreter takes such a case."""
        low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, np.iinfo(INT64).max)
        if not (isinstance(number.expr, Literal) and low <= number.expr.number <= high):
            self.fail_if((), _apply("invert", _within(number.expr, low, high)))

    def _reduce(self, op: Reduction, x: Lazy, spec: Spec, axes: Axes) -> Lazy:
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        order = [kept.index(axis) for axis in x.natural_order() if axis in kept]
        x = x.permuted((*kept, *axes))
        is_short = op.combine is np.add and x.expr.dtype.kind == "f" and _is_short_sum(x, len(axes))
        body = x.expr if is_short else converted(x.expr, op.accumulator(x.expr.dtype))
        out = self.combined(x.shape, len(axes), op.combine.__name__, body, spec.dtype, order)
        return self.reshape(spec, out, shape=spec.shape)

    def combined(
        self,
        extents: Shape,
        reduced: int,
        combine: str,
        body: Expr,
        dtype: DType,
        order: Sequence[int] | None = None,
    ) -> Lazy:
        spec = Spec(extents[: len(extents) - reduced], dtype)
        if not math.prod(extents):
            return Lazy(spec.shape, literal(getattr(np, combine).identity, dtype))
        out = _stored(spec, order=order)
        target = _access(out.permuted((*range(len(spec.shape)), *[None] * reduced)))
        store = Store(target, converted(Total(body.dtype), dtype))
        self.emit(Stage(extents, (store,), reduced, combine, body))
        return out

    def constant(self, spec: Spec, /, data: bytes, stored: Shape, **_: Any) -> Lazy:
        if math.prod(stored) == 1:
            return Lazy(spec.shape, Literal(data, spec.dtype))
        array = np.frombuffer(data, spec.dtype)
        buffer = Buffer(array.size, spec.dtype, Home.CONSTANT, array)
        return Lazy(spec.shape, Access(buffer, 0, dense_strides(stored)))

    def reshape(self, spec: Spec, x: Lazy, shape: Shape) -> Lazy:
        view = x.reshaped(shape) or self.in_memory(x).reshaped(shape)
        assert view is not None
        return view

    def embed(self, spec: Spec, x: Lazy, shape: Shape, region: Region) -> Lazy:
        out = _stored(spec)
        is_box = all(abs(span.step) == 1 for span in region) and all(x.shape)
        for margin in _margins(shape, region) if is_box else [tuple(map(range, shape))]:
            self.copy(_zeros(spec).selected(margin), out.selected(margin))
        self.copy(x, out.selected(region))
        return out

    def concatenate(self, spec: Spec, *parts: Lazy, axis: int) -> Lazy:
        out = _stored(spec)
        regions = shapes.part_regions(tuple(part.shape for part in parts), axis)
        for part, region in zip(parts, regions, strict=True):
            self.copy(Lazy(part.shape, converted(part.expr, spec.dtype)), out.selected(region))
        return out

    def contract(self, spec: Spec, a: Lazy, b: Lazy, labels: products.Labels) -> Lazy:
        summed = [label for label in labels[0] if label not in labels[2]]
        axes = [*labels[2], *summed]
        extent_of = products.label_extents(a.shape, b.shape, labels)
        extents = tuple(extent_of[label] for label in axes)
        factors = tuple(
            self.addressable(factor)
            .permuted(tuple(own.index(label) if label in own else None for label in axes), extents)
            .expr
            for factor, own in zip((a, b), labels, strict=False)
        )
        body = Apply("bitwise_and" if spec.dtype == BOOL else "multiply", factors, spec.dtype)
        return self.combined(extents, len(summed), "add", body, spec.dtype)

    def bounded(self, spec: Spec, index: Lazy, size: int, wraps: bool, noun: str) -> Lazy:
        given = self.computed(index).expr
        whole = converted(given, INT64)
        valid = _within(whole, -size if wraps and given.dtype.kind == "i" else 0, size - 1)
        if given.dtype.kind == "f":
            exact = _apply("equal", converted(whole, FLOAT64), converted(given, FLOAT64))
            valid = _apply("bitwise_and", valid, exact)
        self.fail_if(spec.shape, _apply("invert", valid))
        zero = literal(0, INT64)
        wrapped = _apply("add", whole, literal(size, INT64), dtype=INT64)
        counted = _apply("where", _apply("less", whole, zero), wrapped, whole, dtype=INT64)
        # The run goes on after a failed check, so a bad index must still point somewhere safe.
        return Lazy(spec.shape, _apply("where", valid, counted, zero, dtype=INT64))

    def _indexed(self, x: Lazy, indices: Sequence[Lazy], shape: Shape) -> Lazy:
        rest = len(x.shape) - len(indices)
        picked, base = shape[: len(shape) - rest], _access(x)
        widen = (*range(len(picked)), *[None] * rest)
        via = tuple(
            (_access(self.addressable(index).broadcast(picked).permuted(widen, shape)), stride)
            for index, stride in zip(indices, base.strides, strict=False)
        )
        strides = (0,) * len(picked) + base.strides[len(indices) :]
        return Lazy(shape, Access(base.buffer, base.offset, strides, via))

    def gather(self, spec: Spec, x: Lazy, *indices: Lazy) -> Lazy:
        return self._indexed(self.addressable(x), indices, spec.shape)

    def scatter(self, spec: Spec, values: Lazy, *indices: Lazy, shape: Shape) -> Lazy:
        out = self.in_memory(_zeros(spec))
        self.copy(values, self._indexed(out, indices, values.shape), Write.ADD)
        return out

    def last_writers(self, spec: Spec, places: Lazy, size: int) -> Lazy:
        out = self.in_memory(Lazy(spec.shape, literal(-1, INT64)))
        self.copy(_positions(places.shape), self._indexed(out, [places], places.shape))
        return out

    def cond(self, spec: Bundle, test: Lazy, *operands: Lazy, **sides: Program) -> tuple[Lazy, ...]:
        inputs, outputs = list(map(self.computed, operands)), list(map(_stored, spec.parts))
        test = self.in_memory(test)
        guards = [test, self.in_memory(Lazy((), _apply("invert", test.expr)))]
        for guard, side in zip(guards, (sides["then"], sides["otherwise"]), strict=True):
            inner = _Lowering()
            inner.run(side, inputs, outputs)
            self.steps.append(Loop(1, body=inner.steps, guard=_access(guard).buffer))
        return tuple(outputs)

    def guarded(self, spec: Spec, x: Lazy, condition: Lazy, **_: Any) -> Lazy:
        self.check(spec, condition)
        return x

    def check(self, spec: Spec, *conditions: Lazy) -> Lazy:
        for condition in conditions:
            self.fail_if(condition.shape, _apply("invert", condition.expr))
        return _zeros(spec)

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
            step = _stored(Spec(stack.shape[1:], stack.expr.dtype), Home.SLICE)
            buffer = _access(step).buffer
            loop.slices.append(
                Slice(buffer, _access(stack).buffer, buffer.size, first, direction, slots)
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
                now, following, last = (_stored(part) for _ in range(3))
                starting.copy(self.computed(start), now)
                ending.copy(following, now)
                leaving.copy(now, last)
                held.append((now, following, last))
            else:
                pair = _stored(Spec((2, *part.shape), part.dtype))
                self.copy(start, slot(pair, 0))
                held.append((moving(pair, 0, 1, 2), moving(pair, 1, 1, 2), slot(pair, length % 2)))
        stacks = [_stored(each) for each in spec.parts[carries:]]
        inputs = [
            *(now for now, _, _ in held),
            *(moving(self._dense(x), *walk) for x in operands[carries : carries + sequences]),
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

    def _dense(self, value: Lazy) -> Lazy:
        """The value in C order from the start of a buffer."""
        expr = value.expr
        fits = isinstance(expr, Access) and expr[1:] == (0, dense_strides(value.shape), ())
        return value if fits and _access(value).buffer is not COUNTER else self.in_memory(value)


def _is_short_sum(x: Lazy, reduced: int) -> bool:
    """Whether each lane adds so few terms that it needs no wider accumulator."""
    depth, axis = math.prod(x.shape[len(x.shape) - reduced :]), len(x.shape) - 1
    spreads = (
        all(load.is_contiguous(axis) or not load.varies(axis) for load in accesses(x.expr))
        if reduced
        else False
    )
    return depth <= _SHORT_SUM * (8 if spreads and x.shape[axis] >= 32 else 1)


def _is_large(expr: Expr) -> bool:
    return sum(1 for _ in subexpressions(expr)) > _LARGEST_EXPRESSION


def _within(number: Expr, low: int, high: int) -> Apply:
    return _apply(
        "bitwise_and",
        _apply("greater_equal", number, literal(low, INT64)),
        _apply("less_equal", number, literal(high, INT64)),
    )


def _margins(shape: Shape, box: Region) -> list[Region]:
    """Regions that together cover all of `shape` outside `box`."""
    inner = [range(min(span), max(span) + 1) for span in box]
    return [
        (*inner[:axis], side, *map(range, shape[axis + 1 :]))
        for axis, span in enumerate(inner)
        for side in (range(span.start), range(span.stop, shape[axis]))
    ]


_RULES: dict[Op, Callable[..., Any]] = {
    CONSTANT: _Lowering.constant,
    pick: lambda _, spec, bundle, part: bundle[part],
    shapes.reshape: _Lowering.reshape,
    shapes.transpose: lambda _, spec, x, axes: x.permuted(axes),
    shapes.broadcast: lambda self, spec, x, shape: self.stretched(x, shape),
    shapes.select: lambda _, spec, x, region: x.selected(region),
    shapes.windows: lambda self, spec, x, windows: self.computed(x).windowed(windows, spec.shape),
    shapes.embed: _Lowering.embed,
    shapes.concatenate: _Lowering.concatenate,
    products.contract: _Lowering.contract,
    indexing.gather: _Lowering.gather,
    indexing.scatter: _Lowering.scatter,
    checks.bounded: _Lowering.bounded,
    checks.check: _Lowering.check,
    checks.guarded: _Lowering.guarded,
    loops.scan_op: _Lowering.scan,
    branches.cond_op: _Lowering.cond,
    bundle: lambda _, spec, *parts: parts,
    shapes.positions: lambda _, spec, anchor, shape: _positions(shape),
    assignment.last_writers: _Lowering.last_writers,
}
# These only move values. Any other operation on float16 or long double is left to NumPy.
_ANY_DTYPE = {CONSTANT, bundle, pick, loops.scan_op, branches.cond_op}
_ANY_DTYPE |= {shapes.reshape, shapes.transpose, shapes.broadcast, shapes.select}
