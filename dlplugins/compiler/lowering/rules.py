"""The lowering rule of each primitive: from the builder, the result's spec, the operands and
the parameters, to a lazy value.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from dlplugins.compiler import loop_ir as ir
from dlplugins.compiler.lazy import Lazy
from dlplugins.compiler.lowering.builder import (
    Builder,
    access_of,
    applied,
    counted,
    new_buffer,
    within,
    zeros,
)
from dlplugins.compiler.lowering.narrow_rules import moved
from dlplugins.compiler.lowering.products import contract
from dlplugins.compiler.narrow import FLOAT16, decoded_by
from dlplugins.graph.node import Params
from dlplugins.graph.op import CONSTANT, SIZE, Op
from dlplugins.graph.op_types import Elementwise, bundle, pick
from dlplugins.graph.program import GROWING_INTEGERS
from dlplugins.graph.sizes import hint, usually_within
from dlplugins.graph.spans import length_of, span, whole
from dlplugins.graph.spec import FLOAT32, FLOAT64, INT64, UINT64, Bundle, DType, Shape, Spec
from dlplugins.ops import checks, draws, indexing, ordering, products, shapes
from dlplugins.ops.reductions import Axes, Reduction
from dlplugins.ops.shapes import Region

_SHORT_SUM = 64
_LAYOUT_KEPT_FROM = 1 << 16

# An operation with several results lowers to a tuple.
Result = Lazy | tuple[Lazy, ...]


def elementwise(
    build: Builder, op: Elementwise, xs: list[Lazy], specs: list[Spec], spec: Spec, params: Params
) -> Lazy:
    dtypes = op.dtypes(*specs, **dict(params))[:-1]
    arguments = []
    for operand, own, dtype in zip(xs, specs, dtypes, strict=True):
        if own.weak and own.dtype.kind in "iu" and dtype.kind in "iu" and dtype != own.dtype:
            _require_fit(build, operand, dtype)
        arguments.append(ir.converted(build.stretched(operand, spec.shape).expr, dtype))
    if op.name in ("astype", "stop_gradient"):
        return Lazy(spec.shape, arguments[0])
    if op.name == "power" and spec.dtype.kind == "i":
        build.fail_if(spec.shape, applied("less", arguments[1], ir.literal(0, spec.dtype)))
    if spec.weak and spec.dtype.kind == "i" and op.name in GROWING_INTEGERS:
        _require_no_wrap(build, op.name, arguments)
    wide = ir.Apply(op.name, tuple(map(_computable, arguments)), _computed_in(spec.dtype))
    return Lazy(spec.shape, ir.converted(wide, spec.dtype))


def _computed_in(dtype: DType) -> DType:
    """As in NumPy, each operation on float16 is that on float32, rounded."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def _computable(expr: ir.Expr) -> ir.Expr:
    return ir.converted(expr, _computed_in(expr.dtype))


def _require_no_wrap(build: Builder, name: str, operands: list[ir.Expr]) -> None:
    """An estimate in floats. Near the limit, the interpreter decides."""
    reals = [ir.converted(each, FLOAT64) for each in operands]
    if name == "left_shift":
        name, reals[1] = "multiply", applied("exp2", reals[1], dtype=FLOAT64)
    size = applied("absolute", applied(name, *reals, dtype=FLOAT64), dtype=FLOAT64)
    build.fail_if((), applied("greater", size, ir.literal(0.999 * 2**63, FLOAT64)))


def _require_fit(build: Builder, number: Lazy, dtype: DType) -> None:
    """NumPy's ufuncs never wrap a Python integer to fit, so the interpreter takes such a case."""
    held, wanted = np.iinfo(number.expr.dtype), np.iinfo(dtype)
    low, high = max(held.min, wanted.min), min(held.max, wanted.max)
    if not (isinstance(number.expr, ir.Literal) and low <= number.expr.number <= high):
        build.fail_if((), applied("invert", within(number.expr, low, high)))


def reduction(build: Builder, op: Reduction, x: Lazy, spec: Spec, axes: Axes) -> Lazy:
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    order = [kept.index(axis) for axis in x.natural_order() if axis in kept]
    x = Lazy(x.shape, _computable(x.expr)).permuted((*kept, *axes))
    sizes = decoded_by(x.expr, "absolute") if op.combine is np.maximum else ()
    if sizes and spec.dtype == FLOAT32:
        # The bits of magnitudes are in their order, with NaN's last, and compare more quickly.
        each = applied("float_bits", x.expr, dtype=np.dtype(np.uint32))
        bits = build.combined(x.shape, len(axes), "maximum", each, each.dtype, order)
        largest = Lazy(bits.shape, applied("float_of_bits", bits.expr, dtype=FLOAT32))
        return reshape(build, spec, largest, shape=spec.shape)
    is_short = op.combine is np.add and x.expr.dtype.kind == "f" and _is_short_sum(x, len(axes))
    body = x.expr if is_short else ir.converted(x.expr, op.accumulator(x.expr.dtype))
    out = build.combined(x.shape, len(axes), op.combine.__name__, body, spec.dtype, order)
    return reshape(build, spec, out, shape=spec.shape)


def constant(build: Builder, spec: Spec, /, data: bytes, stored: Shape, **_: object) -> Lazy:
    if math.prod(stored) == 1:
        return Lazy(spec.shape, ir.Literal(data, spec.dtype))
    array = np.frombuffer(data, spec.dtype)
    buffer = ir.Buffer(array.size, spec.dtype, ir.MemorySpace.CONSTANT, array)
    return Lazy(spec.shape, ir.Access(buffer, 0, ir.dense_strides(stored)))


def reshape(build: Builder, spec: Spec, x: Lazy, shape: Shape) -> Lazy:
    if view := x.reshaped(shape):
        return view
    is_large = hint(spec.size) >= _LAYOUT_KEPT_FROM
    if is_large and (view := build.in_memory(x, x.order_for(shape)).reshaped(shape)):
        return view
    return Lazy(shape, access_of(build.in_memory(x)).restrided(ir.dense_strides(shape)))


def embed(build: Builder, spec: Spec, x: Lazy, shape: Shape, region: Region) -> Lazy:
    out = new_buffer(spec)
    is_box = all(abs(each.step) == 1 for each in region) and all(x.shape)
    if not is_box:
        build.copy(zeros(spec), out)
    build.copy(x, out.selected(region))  # First if it can be, so that it fuses with its producer.
    for margin in _margins(shape, region) if is_box else ():
        build.copy(zeros(spec).selected(margin), out.selected(margin))
    return out


def contiguous(build: Builder, spec: Spec, x: Lazy) -> Lazy:
    x, apart = build.computed(x), Builder()
    out = apart.dense(x)
    build.statements += apart.as_block()
    return out


def mix(build: Builder, spec: Spec, x: Lazy, matrix: products.Matrix, axis: int) -> Lazy:
    """One stage makes every row, so that each value is loaded once."""
    x, out = build.computed(x), new_buffer(spec)

    def at(value: Lazy, along: int, place: int) -> ir.Expr:
        one = value.selected(shapes.along(value.shape, along, range(place, place + 1)))
        return one.permuted(tuple(each for each in range(len(value.shape)) if each != along)).expr

    def combination(row: Sequence[float]) -> ir.Expr:
        total: ir.Expr | None = None
        for place, factor in sorted(enumerate(row), key=lambda pair: pair[1] <= 0):
            term, scale = at(x, axis, place), factor if total is None else abs(factor)
            if scale != 1:
                term = applied("multiply", term, ir.literal(scale, spec.dtype), dtype=spec.dtype)
            if factor and total is not None:
                total = applied("add" if factor > 0 else "subtract", total, term, dtype=spec.dtype)
            elif factor:
                total = term
        return total or ir.literal(0, spec.dtype)

    targets = [access_of(Lazy((), at(out, 0, place))) for place in range(len(matrix))]
    build.emit(ir.Stage(spec.shape[1:], tuple(map(ir.Store, targets, map(combination, matrix)))))
    return out


def _assembled(build: Builder, spec: Spec, parts: Sequence[Lazy], regions: list[Region]) -> Lazy:
    """Large parts that agree keep their order in memory, as channels that come last do."""
    orders = {tuple(x.natural_order()) for x in parts if ir.accesses(x.expr)}
    is_spread = all(
        (n == 1) == (m == 1) for x in parts for n, m in zip(x.shape, spec.shape, strict=True)
    )
    is_kept = len(orders) == 1 and is_spread and hint(spec.size) >= _LAYOUT_KEPT_FROM
    out = new_buffer(spec, order=orders.pop() if is_kept else None)
    for part, region in zip(parts, regions, strict=True):
        build.copy(Lazy(part.shape, ir.converted(part.expr, spec.dtype)), out.selected(region))
    return out


def concatenate(build: Builder, spec: Spec, *parts: Lazy, axis: int) -> Lazy:
    return _assembled(build, spec, parts, shapes.part_regions(tuple(x.shape for x in parts), axis))


def interleave(build: Builder, spec: Spec, *parts: Lazy, strides: Shape) -> Lazy:
    return _assembled(build, spec, parts, shapes.phase_regions(parts[0].shape, strides))


def bounded(build: Builder, spec: Spec, index: Lazy, size: int, wraps: bool, noun: str) -> Lazy:
    given = build.computed(index).expr
    number = ir.converted(given, INT64)
    valid = within(number, -size if wraps and given.dtype.kind == "i" else 0, size - 1)
    if given.dtype.kind == "f":
        exact = applied("equal", ir.converted(number, FLOAT64), ir.converted(given, FLOAT64))
        valid = applied("bitwise_and", valid, exact)
    build.fail_if(spec.shape, applied("invert", valid))
    zero = ir.literal(0, INT64)
    wrapped = applied("add", number, ir.literal(size, INT64), dtype=INT64)
    counted = applied("where", applied("less", number, zero), wrapped, number, dtype=INT64)
    # The run goes on after a failed check, so a bad index must still point somewhere safe.
    return Lazy(spec.shape, applied("where", valid, counted, zero, dtype=INT64))


def _indexed(build: Builder, x: Lazy, indices: Sequence[Lazy], shape: Shape) -> Lazy:
    rest = len(x.shape) - len(indices)
    picked, base = shape[: len(shape) - rest], access_of(x)
    widen = (*range(len(picked)), *[None] * rest)
    picks = tuple(
        (access_of(build.addressable(index).broadcast(picked).permuted(widen, shape)), stride)
        for index, stride in zip(indices, base.strides, strict=False)
    )
    strides = (0,) * len(picked) + base.strides[len(indices) :]
    return Lazy(shape, ir.Access(base.buffer, base.offset, strides, picks))


def gather(build: Builder, spec: Spec, x: Lazy, *indices: Lazy) -> Lazy:
    if x.is_narrow and not any(load.indices for load in ir.accesses(x.expr)):
        held = [build.addressable(index) for index in indices]

        def picked_from(expr: ir.Expr) -> ir.Expr:
            if isinstance(expr, ir.Apply):
                return expr._replace(operands=tuple(map(picked_from, expr.operands)))
            return _indexed(build, Lazy(x.shape, expr), held, spec.shape).expr

        return Lazy(spec.shape, picked_from(x.expr))
    if not (isinstance(x.expr, ir.Access) and x.expr.is_counter):
        return _indexed(build, build.addressable(x), indices, spec.shape)
    # Positions are in no memory, so those that are picked are computed.
    picked = access_of(_indexed(build, x, indices, spec.shape))
    total: ir.Expr = picked._replace(indices=())
    for index, stride in picked.indices:
        step = applied("multiply", index, ir.literal(stride, INT64), dtype=INT64)
        total = applied("add", total, step, dtype=INT64)
    return Lazy(spec.shape, total)


def _written_at(
    mode: ir.Write, build: Builder, spec: Spec, x: Lazy, values: Lazy, *indices: Lazy, **_: object
) -> Lazy:
    """All that it reads comes before the copy of `x`, so that the copy can be coalesced."""
    out = new_buffer(spec)
    target = _indexed(build, out, indices, values.shape)
    if not set(_buffers(values)).isdisjoint(_buffers(x)):
        values = build.in_memory(values, values.natural_order())
    build.copy(x, out)
    build.copy(values, target, mode)
    return out


def scatter(build: Builder, spec: Spec, values: Lazy, *indices: Lazy, shape: Shape) -> Lazy:
    return _written_at(ir.Write.ADD, build, spec, zeros(spec), values, *indices)


def last_writers(build: Builder, spec: Spec, places: Lazy, size: int) -> Lazy:
    """Its table is read only where it was written, and so needs no clearing."""
    writers = _indexed(build, new_buffer(Spec((size,), INT64)), [places], spec.shape)
    build.copy(counted(spec.shape), writers)
    return build.in_memory(writers)


def random_key(build: Builder, spec: Spec, *counters: Lazy, word: int) -> Lazy:
    key = ir.literal(draws.first_key(word), UINT64)
    for counter in counters:
        moved = applied("add", key, ir.converted(counter.expr, UINT64), dtype=UINT64)
        key = applied("mixed_key", moved, dtype=UINT64)
    return Lazy((), key)


def _buffers(value: Lazy) -> list[ir.Buffer]:
    return [load.buffer for load in ir.accesses(value.expr) if not load.is_counter]


def barrier(build: Builder, spec: Bundle, *values: Lazy) -> tuple[Lazy, ...]:
    held = tuple(map(build.computed, values))
    build.statements.append(ir.Barrier([buffer for each in held for buffer in _buffers(each)]))
    return held


def checks_passed(build: Builder, spec: Spec, anchor: Lazy) -> Lazy:
    apart, status = Builder(), ir.Access(ir.STATUS, 0, ())
    passed = apart.in_memory(Lazy((), applied("equal", status, ir.literal(0, INT64))))
    build.statements += apart.as_block()
    return passed


def guarded(build: Builder, spec: Spec, x: Lazy, condition: Lazy, **_: object) -> Lazy:
    check(build, spec, condition)
    return x


def check(build: Builder, spec: Spec, *conditions: Lazy) -> Lazy:
    for condition in conditions:
        build.fail_if(condition.shape, applied("invert", condition.expr))
    return zeros(spec)


def _is_short_sum(x: Lazy, reduced: int) -> bool:
    """Whether each lane adds so few terms that it needs no wider accumulator."""
    depth, axis = math.prod(x.shape[len(x.shape) - reduced :]), len(x.shape) - 1
    loads = ir.accesses(x.expr)
    spreads = reduced and all(load.is_contiguous(axis) or not load.varies(axis) for load in loads)
    return usually_within(depth, _SHORT_SUM * (8 if spreads and hint(x.shape[axis]) >= 32 else 1))


def _margins(shape: Shape, box: Region) -> list[Region]:
    """Regions that together cover all of `shape` outside `box`."""
    inner = [span(x.start if x.step > 0 else x.stop + 1, length_of(x)) for x in box]
    return [
        (*inner[:axis], side, *map(whole, shape[axis + 1 :]))
        for axis, held in enumerate(inner)
        for side in (whole(held.start), span(held.stop, shape[axis] - held.stop))
    ]


RULES: dict[Op, Callable[..., Result]] = {
    CONSTANT: constant,
    SIZE: lambda _, spec, size: Lazy((), ir.SizeValue(size)),
    pick: lambda _, spec, bundle, part: bundle[part],
    shapes.reshape: moved(reshape),
    shapes.transpose: lambda _, spec, x, axes: x.permuted(axes),
    shapes.broadcast: lambda build, spec, x, shape: build.stretched(x, shape),
    shapes.select: lambda _, spec, x, region: x.selected(region),
    shapes.windows: lambda build, spec, x, windows: build.computed(x).windowed(windows, spec.shape),
    shapes.embed: moved(embed),
    shapes.concatenate: concatenate,
    shapes.interleave: interleave,
    products.contract: contract,
    indexing.gather: gather,
    indexing.scatter: scatter,
    checks.bounded: bounded,
    checks.check: check,
    draws.random_key: random_key,
    products.mix: mix,
    indexing.scatter_add: partial(_written_at, ir.Write.ADD),
    indexing.scatter_set: partial(_written_at, ir.Write.SET),
    ordering.after: lambda _, spec, x, *others: x,
    ordering.barrier: barrier,
    ordering.checks_passed: checks_passed,
    ordering.contiguous: moved(contiguous),
    ordering.stored: lambda build, spec, x: build.computed(x),
    checks.guarded: guarded,
    bundle: lambda _, spec, *parts: parts,
    shapes.positions: lambda _, spec, anchor, shape: counted(shape),
    indexing.last_writers: last_writers,
}
