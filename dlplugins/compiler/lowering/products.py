"""Lowers a product. A factor that is stored in few bits is read where it lies."""

from functools import reduce

from dlplugins.compiler import loop_ir as ir
from dlplugins.compiler.lazy import Lazy
from dlplugins.compiler.loop_transforms import canonical
from dlplugins.compiler.lowering.builder import Builder, access_of, applied
from dlplugins.compiler.narrow import FLOAT16, decoded_by, dot_axis, overlaps, widened
from dlplugins.graph.spec import BOOL, FLOAT32, Shape, Spec
from dlplugins.ops.products import Labels, label_extents


def contract(build: Builder, spec: Spec, a: Lazy, b: Lazy, labels: Labels) -> Lazy:
    summed = [label for label in labels[0] if label not in labels[2]]
    axes = [*labels[2], *summed]
    extent_of = label_extents(a.shape, b.shape, labels)
    extents = tuple(extent_of[label] for label in axes)
    left, right = (
        _readable(build, factor)
        .permuted(tuple(own.index(label) if label in own else None for label in axes), extents)
        .expr
        for factor, own in zip((a, b), labels, strict=False)
    )
    total = _Product(build, extents, len(summed)).of(left, right)
    return Lazy(spec.shape, ir.converted(total, spec.dtype))


def _readable(build: Builder, factor: Lazy) -> Lazy:
    if factor.is_narrow and not any(load.indices for load in ir.accesses(factor.expr)):
        return factor
    factor = build.addressable(factor)
    return Lazy(factor.shape, widened(factor.expr)) if factor.expr.dtype == FLOAT16 else factor


def _times(left: ir.Expr, right: ir.Expr) -> ir.Expr:
    name = "bitwise_and" if left.dtype == BOOL else "multiply"
    return applied(name, left, right, dtype=left.dtype)


def _axes(expr: ir.Expr) -> set[int]:
    """Those along which it varies."""
    return {axis for x in ir.accesses(expr) for axis in range(len(x.strides)) if x.varies(axis)}


class _Product:
    """Sums over the last axes of `extents`. It takes scales and offsets out of the sum."""

    def __init__(self, build: Builder, extents: Shape, reduced: int) -> None:
        self._build, self._extents, self._reduced = build, extents, reduced
        self._rank = len(extents) - reduced

    def of(self, left: ir.Expr, right: ir.Expr) -> ir.Expr:
        for one, other in ((left, right), (right, left)):
            if parts := decoded_by(one, "shifted"):
                shift = self._of_offsets(parts[1:], other)
                return applied("add", self.of(parts[0], other), shift, dtype=FLOAT32)
        for at, (one, other) in enumerate(((left, right), (right, left))):
            entry, *scales = decoded_by(one, "scaled") or [one]
            if outer := [each for each in scales if not self._is_summed(each)]:
                rest = _scaled(entry, [each for each in scales if each not in outer])
                total = self.of(other, rest) if at else self.of(rest, other)
                return reduce(_times, map(self._outside, outer), total)
        return self._sum(*self._plain(left, right))

    def _is_summed(self, expr: ir.Expr) -> bool:
        return max(_axes(expr), default=-1) >= self._rank

    def _outside(self, expr: ir.Expr) -> ir.Expr:
        return Lazy(self._extents, expr).permuted(tuple(range(self._rank))).expr

    def _of_offsets(self, offsets: tuple[ir.Expr, ...], other: ir.Expr) -> ir.Expr:
        """Their product has rank one, so this sum is small."""
        inner = reduce(_times, filter(self._is_summed, offsets), other)
        kept = tuple(n if axis in _axes(inner) else 1 for axis, n in enumerate(self._extents))
        extents = (*kept[: self._rank], *self._extents[self._rank :])
        total = self._build.combined(extents, self._reduced, "add", inner, FLOAT32).expr
        outer = (self._outside(each) for each in offsets if not self._is_summed(each))
        return reduce(_times, outer, total)

    def _plain(self, left: ir.Expr, right: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """Factors in a form that the backend multiplies quickly."""
        pair = [left, right]
        nothing = (ir.Store(ir.Access(ir.STATUS, 0, (0,) * len(self._extents)), left),)
        if decoded_by(left, "widen", "scaled") and decoded_by(right, "widen", "scaled"):
            stage = ir.Stage(self._extents, nothing, self._reduced, "add", _times(left, right))
            if dot_axis(canonical(stage), self._build.narrow.multiplied) is not None:
                return left, right
        for at in (0, 1):
            entry, *scales = decoded_by(pair[at], "scaled") or [pair[at]]
            if scales and all(_axes(each) <= _axes(pair[1 - at]) for each in scales):
                pair[1 - at] = self._stored(reduce(_times, scales, pair[1 - at]))
                pair[at] = widened(entry)
            elif scales:
                pair[at] = self._stored(pair[at])
        return self._without_windows(pair[0]), self._without_windows(pair[1])

    def _stored(self, expr: ir.Expr) -> ir.Expr:
        shape = tuple(n if axis in _axes(expr) else 1 for axis, n in enumerate(self._extents))
        value = Lazy(shape, expr)
        return self._build.in_memory(value, value.natural_order()).expr

    def _without_windows(self, factor: ir.Expr) -> ir.Expr:
        """Windows are widened before they overlap."""
        for load in decoded_by(factor, "widen", "rounded"):
            if isinstance(load, ir.Access) and overlaps(load, self._extents):
                flat = ir.Rewriter(lambda x: ir.Access(x.buffer, 0, (1,))).expr(factor)
                whole = self._build.in_memory(Lazy((load.buffer.size,), flat))
                return load._replace(buffer=access_of(whole).buffer)
        return factor

    def _sum(self, left: ir.Expr, right: ir.Expr) -> ir.Expr:
        body = _times(left, right)
        return self._build.combined(self._extents, self._reduced, "add", body, body.dtype).expr


def _scaled(entry: ir.Expr, scales: list[ir.Expr]) -> ir.Expr:
    return applied("scaled", entry, *scales, dtype=FLOAT32) if scales else widened(entry)
