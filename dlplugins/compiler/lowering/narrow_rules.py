"""Lowers the operations that make, move and read values in few bits."""

from collections.abc import Callable

from dlplugins.compiler import loop_ir as ir
from dlplugins.compiler.lazy import Lazy
from dlplugins.compiler.lowering.builder import Builder, access_of, applied
from dlplugins.compiler.narrow import INT8, decoded_by, widened
from dlplugins.graph import storage
from dlplugins.graph.op import Op
from dlplugins.graph.spec import FLOAT32, Spec
from dlplugins.ops import elementwise, rounding


def to_bfloat16(build: Builder, spec: Spec, x: Lazy) -> Lazy:
    """The store fuses with whatever makes `x`."""
    is_stored = any(entry.dtype == ir.BFLOAT16 for entry in decoded_by(x.expr, "widen"))
    if is_stored or decoded_by(x.expr, "rounded"):
        return x
    if ir.BFLOAT16 in build.narrow.multiplied:
        entries = Lazy(x.shape, ir.Apply("astype", (x.expr,), ir.BFLOAT16))
        return Lazy(x.shape, widened(build.in_memory(entries, x.natural_order()).expr))
    # With no dot instruction, a weight is rounded as it is packed, by the thread that needs it.
    is_weight = isinstance(x.expr, ir.Access) and x.expr.buffer.space is ir.MemorySpace.ARGUMENT
    function = "rounded" if is_weight and build.narrow.converts else "to_bfloat16"
    return Lazy(x.shape, applied(function, x.expr, dtype=FLOAT32))


def dequantize(build: Builder, spec: Spec, steps: Lazy, size: Lazy) -> Lazy:
    if INT8 not in build.narrow.multiplied:
        parts = steps.expr, build.stretched(size, spec.shape).expr
        return Lazy(spec.shape, applied("multiply", *parts, dtype=FLOAT32))
    entries = build.in_memory(Lazy(spec.shape, applied("to_int8", steps.expr, dtype=INT8)))
    scale = build.addressable(size).broadcast(spec.shape)
    return Lazy(spec.shape, applied("scaled", entries.expr, scale.expr, dtype=FLOAT32))


def unpack(build: Builder, spec: Spec, record: Lazy) -> Lazy:
    whole, fields = access_of(record).buffer, dict[str, ir.Expr]()
    for name, (own, start) in storage.fields_of(whole.dtype).items():
        dtype = ir.BFLOAT16 if name == "bfloat16" else own.dtype
        field = ir.Buffer(own.size, dtype, whole.space, base=whole, start=start)
        fields[name] = ir.Access(field, 0, ir.dense_strides(own.shape))
    if "bfloat16" in fields:
        return Lazy(spec.shape, widened(fields["bfloat16"]))
    scales, offsets = (
        [fields[name] for name in names if name in fields]
        for names in (storage.SCALES, storage.OFFSETS)
    )
    value = applied("scaled", fields["int8"], *scales, dtype=FLOAT32)
    return Lazy(
        spec.shape, applied("shifted", value, *offsets, dtype=FLOAT32) if offsets else value
    )


def moved(rule: Callable[..., Lazy]) -> Callable[..., Lazy]:
    """A rule that only moves its first operand, made to move narrow entries as they are."""

    def narrowly(build: Builder, spec: Spec, x: Lazy, **params: object) -> Lazy:
        for entry in decoded_by(x.expr, "widen"):
            out = rule(build, spec._replace(dtype=entry.dtype), Lazy(x.shape, entry), **params)
            return Lazy(out.shape, widened(out.expr))
        return rule(build, spec, x, **params)

    return narrowly


RULES: dict[Op, Callable[..., Lazy]] = {
    elementwise.to_bfloat16: to_bfloat16,
    rounding.dequantize: dequantize,
    storage.unpack: unpack,
}
