"""Rules for the operations that move, pick, reduce and multiply whole arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlplugins.graph.node import Node
from dlplugins.graph.op import filled
from dlplugins.graph.op_types import bundle, pick
from dlplugins.graph.sizes import varies
from dlplugins.graph.spans import length_of, whole
from dlplugins.graph.spec import FLOAT32, FLOAT64, INT64, Bundle, Shape, Spec, Value
from dlplugins.onnx.operators import (
    holds_array,
    int64s,
    operator,
    reshaped,
    rule,
    widened,
    zero_unless,
)
from dlplugins.ops.einsum import einsum
from dlplugins.ops.elementwise import cast
from dlplugins.ops.indexing import Pattern
from dlplugins.ops.products import Labels, contract
from dlplugins.ops.reductions import Axes, reduced_shape
from dlplugins.ops.shapes import Region, Window, arange, interleave, positions, select

rule("broadcast_to")(lambda node, x, shape: operator("Expand", node.spec, x, int64s(shape)))


@rule("reshape")
def _reshape(node: Node, x: Node, shape: Shape) -> Value:
    """`Reshape` can work out one extent by itself."""
    if sum(map(varies, shape)) == 1:
        shape = tuple(-1 if varies(extent) else extent for extent in shape)
    return operator("Reshape", node.spec, x, int64s(shape))


@rule("transpose")
def _transpose(node: Node, x: Node, axes: Axes) -> Value:
    return x if list(axes) == sorted(axes) else operator("Transpose", node.spec, x, perm=axes)


@rule("concatenate")
def _concatenate(node: Node, *parts: Node, axis: int) -> Value:
    alike = (cast(part, node.dtype) for part in parts if part.size)
    return operator("Concat", node.spec, *alike, axis=axis)


@rule("select")
def _select(node: Node, x: Node, region: Region) -> Value:
    """Going backwards, the stop is counted from the end, since it may lie before the start."""
    cuts = [
        (span.start, span.stop - (extent if span.step < 0 else 0), axis, span.step)
        for axis, (span, extent) in enumerate(zip(region, x.shape, strict=True))
        if span != whole(extent)
    ]
    return operator("Slice", node.spec, x, *map(int64s, zip(*cuts, strict=True))) if cuts else x


def _taken(x: Value, indices: Value, axis: int) -> Value:
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return operator("Gather", Spec(shape, x.dtype), x, cast(indices, INT64), axis=axis)


@rule("embed")
def _embed(node: Node, x: Value, shape: Shape, region: Region) -> Value:
    if not x.size:
        return filled(node.spec, 0)
    if not shape:
        return x
    # An axis with gaps gets one zero at its end, which each gap then takes.
    margins = [
        (span.start, n - span.stop) if span.step == 1 else (0, 1)
        for span, n in zip(region, shape, strict=True)
    ]
    x = widened(x)
    padded = tuple(n + sum(pair) for n, pair in zip(x.shape, margins, strict=True))
    x = operator("Pad", Spec(padded, x.dtype), x, int64s(sum(zip(*margins, strict=True), ())))
    for axis, span in enumerate(region):
        if span.step != 1:
            sources, gaps = divmod(arange(shape[axis]) - span.start, span.step)
            is_placed = (gaps == 0) & (sources >= 0) & (sources < length_of(span))
            x = _taken(x, np.where(is_placed, sources, length_of(span)), axis)
    return cast(x, node.dtype)


@rule("windows")
def _windows(node: Node, x: Value, windows: tuple[Window, ...]) -> Value:
    for axis, size, stride, dilation in windows:
        places = positions(0, shape=(node.shape[axis], 1)) * stride + np.arange(size) * dilation
        x = np.moveaxis(_taken(x, places, axis), axis + 1, -1)  # type: ignore[type-var]
    return x


@rule("positions")
def _positions(node: Node, anchor: Node, shape: Shape) -> Value:
    return reshaped(operator("Range", Spec((node.size,), INT64), 0, node.size, 1), shape)


@rule("bounded")
def _bounded(node: Node, index: Node, size: int, wraps: bool, noun: str) -> Value:
    wide = cast(index, INT64)
    if noun == "token" and index.dtype.kind != "f":  # `Gather` itself refuses one past the end.
        return np.where(wide < 0, size, wide)
    is_valid = (wide >= (-size if wraps and index.dtype.kind != "u" else 0)) & (wide < size)
    is_valid = is_valid & (wide == index) if index.dtype.kind == "f" else is_valid
    return (np.where(wide < 0, wide + size, wide) if wraps else wide) + zero_unless(~is_valid)


@rule("guarded")
def _guarded(node: Node, x: Node, condition: Node, **_: object) -> Value:
    if holds_array(condition) and np.all(condition.source):
        return x
    return np.where(zero_unless(np.logical_not(condition)) == 0, x, x)


@rule("index")
def _index(
    node: Node, x: Node, *indices: Node, shape: Shape, pattern: Pattern, place: int
) -> Value | None:
    """One index needs none of the body's transposes."""
    if len(indices) > 1:
        return None
    spans = (whole(n) if span is None else span for span, n in zip(pattern, shape, strict=True))
    sliced = select(reshaped(x, shape), region=tuple(spans))
    return _taken(sliced, indices[0], place) if indices else sliced


def _joined(indices: Sequence[Value], shape: Shape) -> tuple[Value, Shape]:
    """One index in place of several, and the shape with their axes made one."""
    flat = indices[0]
    for index, extent in zip(indices[1:], shape[1:], strict=False):
        flat = flat * extent + index
    return flat, (math.prod(shape[: len(indices)]), *shape[len(indices) :])


@rule("gather")
def _gather(node: Node, x: Node, *indices: Node) -> Value:
    flat, shape = _joined(indices, x.shape)
    return _taken(reshaped(x, shape), flat, 0)


def _scattered(start: Node, places: Value, values: Value, reduction: str) -> Value:
    return operator("ScatterElements", start.spec, start, places, values, reduction=reduction)


def _repeated(number: int, spec: Spec) -> Node:
    """Made at run time, so that it takes no room in the file."""
    return operator("Expand", spec, spec.dtype.type(number), int64s(spec.shape))


@rule("scatter")
def _scatter(node: Node, values: Value, *indices: Node, shape: Shape) -> Value:
    if not values.size:
        return filled(node.spec, 0)
    flat, (rows, *rest) = _joined(indices, shape)
    values = widened(values).reshape(flat.size, math.prod(rest))
    places = np.broadcast_to(flat.reshape(-1, 1), values.shape)
    zeros = _repeated(0, Spec((rows, math.prod(rest)), values.dtype))
    return cast(_scattered(zeros, places, values, "add"), node.dtype).reshape(shape)


def _writers(places: Value, size: int) -> Value:
    """For each of `size` rows, the last position in `places` that names it, or -1."""
    order = positions(places, shape=places.shape)
    return _scattered(_repeated(-1, Spec((size,), INT64)), places, order, "max")


rule("last_writers")(lambda node, places, size: _taken(_writers(places, size), places, 0))


@rule("scatter_set")
def _scatter_set(node: Node, x: Node, values: Node, places: Node, is_distinct: bool) -> Value:
    """ONNX does not say which value wins where a place repeats."""
    writers = _writers(places, x.shape[0])
    is_written = reshaped(writers >= 0, writers.shape + (1,) * (x.ndim - 1))
    return np.where(is_written, _taken(values, np.maximum(writers, 0), 0), x)


@rule("interleave")
def _interleave(node: Node, *parts: Node, strides: Shape) -> Value:
    return interleave.evaluate(*parts, strides=strides)  # type: ignore[return-value]


rule("after", "contiguous", "stored")(lambda node, x, *_: x)
rule("barrier")(lambda node, *values: bundle(*values))


def reduced(name: str, x: Value, axes: Axes, keepdims: bool) -> Value:
    spec = Spec(reduced_shape(x.shape, axes, keepdims), x.dtype)
    return operator(name, spec, x, int64s(axes), keepdims=int(keepdims)) if axes else x


def are_last(axes: Axes, x: Value) -> bool:
    return axes == tuple(range(x.ndim - len(axes), x.ndim))


def _summed(name: str, x: Value, axes: Axes, keepdims: bool) -> Value:
    """Along any axis but the last, runtimes add in one chain, which float32 is too short for."""
    wide = widened(x) if are_last(axes, x) else cast(x, FLOAT64)
    return cast(reduced(name, wide, axes, keepdims), x.dtype)


@rule("sum")
def _sum(node: Node, x: Value, axes: Axes, keepdims: bool) -> Value:
    if not x.size:
        return filled(node.spec, 0)
    if x.dtype.kind == "f":
        return _summed("ReduceSum", x, axes, keepdims)
    if x.dtype.itemsize < INT64.itemsize:
        return cast(reduced("ReduceSum", cast(x, INT64), axes, keepdims), node.dtype)
    for axis in axes:  # `ReduceSum` may round large integers, and `CumSum` does not.
        x = _taken(np.cumsum(x, axis), int64s([-1]), axis)
    return reshaped(x, node.shape)


@rule("mean")
def _mean(node: Node, x: Node, axes: Axes, keepdims: bool) -> Value | None:
    return _summed("ReduceMean", x, axes, keepdims) if x.dtype.kind == "f" and x.size else None


@rule("prod")
def _prod(node: Node, x: Node, axes: Axes, keepdims: bool) -> Value | None:
    return reduced("ReduceProd", x, axes, keepdims) if x.dtype == FLOAT32 and x.size else None


@rule("max", "min")
def _extreme(node: Node, x: Value, axes: Axes, keepdims: bool) -> Value:
    x = widened(x, modular=False)
    best = reduced(f"Reduce{node.op.name.title()}", x, axes, keepdims)
    if x.dtype.kind == "f":  # Runtimes skip NaN, and NumPy does not.
        best = np.where(np.any(x != x, axes, keepdims=keepdims), math.nan, best)
    return cast(best, node.dtype)


@rule("cumsum")
def _cumsum(node: Node, x: Value, axis: int, reverse: bool) -> Value:
    x = widened(x)
    return cast(
        operator("CumSum", Spec(x.shape, x.dtype), x, axis, reverse=int(reverse)), node.dtype
    )


def _ascending(keys: Value, axis: int) -> Value:
    """The order that sorts. `TopK` is stable."""
    spec = Bundle((Spec(keys.shape, keys.dtype), Spec(keys.shape, INT64)))
    top = operator("TopK", spec, keys, int64s([keys.shape[axis]]), axis=axis, largest=0)
    return pick(top, part=1)


@rule("top_places")
def _top_places(node: Node, keys: Value, k: int) -> Value:
    keys = widened(keys, modular=False)
    spec = Bundle((Spec(node.shape, keys.dtype), node.spec))
    return pick(operator("TopK", spec, keys, int64s([k]), axis=-1), part=1)


def _in_order(x: Value, order: Value, axis: int) -> Value:
    return operator("GatherElements", Spec(x.shape, x.dtype), x, order, axis=axis)


@rule("argsort")
def _argsort(node: Node, x: Value, axis: int, kind: str | None) -> Value:
    x = widened(x, modular=False)
    if x.dtype.kind != "f":
        return _ascending(x, axis)
    # `TopK` has no place for NaN, so a second pass moves it to the end.
    order = _ascending(np.where(x != x, math.inf, x), axis)
    return _in_order(order, _ascending(_in_order(cast(x != x, INT64), order, axis), axis), axis)


rule("sort")(lambda node, x, axis: _in_order(x, np.argsort(x, axis), axis))


@rule("matmul")
def _matmul(node: Node, a: Value, b: Value) -> Value:
    if not a.size:
        return filled(node.spec, 0)
    a, b = (widened(each, dtype=node.dtype) for each in (a, b))
    return cast(operator("MatMul", Spec(node.shape, a.dtype), a, b), node.dtype)


@rule("contract")
def _contract(node: Node, a: Node, b: Node, labels: Labels) -> Any:
    """The interpreter's own way, as one `matmul`."""
    return contract.evaluate(a, b, labels=labels)


@rule("einsum")
def _einsum(node: Node, *operands: Node, terms: tuple[str, ...], result: str) -> Value | None:
    """From left to right, since the body's order depends on extents, which may vary."""
    if len(operands) < 3:
        return None
    first, second, *rest = (cast(each, node.dtype) for each in operands)
    needed = result + "".join(terms[2:])
    kept = "".join(label for label in dict.fromkeys(terms[0] + terms[1]) if label in needed)
    pair = einsum(first, second, terms=terms[:2], result=kept)
    return einsum(pair, *rest, terms=(kept, *terms[2:]), result=result)
