"""The algorithms that a CPU runs in place of a composite's own body, or of a call to LAPACK."""

from collections.abc import Callable
from functools import partial

from dlplugins.backends.cpu.target import host
from dlplugins.compiler.loop_ir import BFLOAT16
from dlplugins.compiler.narrow import NarrowTypes
from dlplugins.compiler.simplify import Substitutes
from dlplugins.graph.node import Node
from dlplugins.graph.op_types import Composite
from dlplugins.graph.spec import Shape
from dlplugins.ops import (
    attention,
    cached_attention,
    convolution,
    repeats,
    tiled_attention,
    winograd,
)
from dlplugins.ops.convolution import Slides
from dlplugins.ops.linalg import factorisations, native_eigh, small, solves, spectra
from dlplugins.ops.rounding import is_rounded

_SHARED_EIGH_FROM = 128

_WINOGRAD_SHARE = 0.75


def _attention(q: Node, k: Node, v: Node, *_: Node, **__: object) -> Composite | None:
    return attention.long_attention if attention.is_long(q, k, v) else None


def _cached_attention(q: Node, k: Node, v: Node, *_: Node, **__: object) -> Composite | None:
    return cached_attention.in_tiles if cached_attention.has_tiles(q.spec, k.spec, v.spec) else None


def _correlate(x: Node, kernel: Node, slides: Slides, has_dots: bool = False) -> Composite | None:
    # The direct method is twice as quick on bfloat16, which Winograd's transforms do not keep.
    share = 0.35 if has_dots and is_rounded(x) and is_rounded(kernel) else _WINOGRAD_SHARE
    applies = winograd.applies(x.spec, kernel.shape[-1], kernel.shape[1:-2], slides, share)
    return winograd.correlate if applies else None


def _correlate_kernel(x: Node, delta: Node, slides: Slides, sizes: Shape) -> Composite | None:
    applies = winograd.applies(x.spec, delta.shape[-1], sizes, slides, _WINOGRAD_SHARE)
    return winograd.correlate_kernel if applies else None


def _if_small(composite: Composite) -> Callable[..., Composite | None]:
    return lambda *nodes, **_: composite if small.applies(*(x.spec for x in nodes)) else None


def _eigh(a: Node) -> Composite | None:
    """Both give the same bits."""
    if not native_eigh.applies(a.spec):
        return None
    is_shared = a.ndim == 2 and len(a) >= _SHARED_EIGH_FROM and host().threads > 1
    return native_eigh.eigh_in_halves if is_shared else native_eigh.eigh


def _eigvalsh(a: Node) -> Composite | None:
    return native_eigh.eigvalsh if native_eigh.applies(a.spec) else None


SUBSTITUTES: Substitutes = {
    attention.attention: _attention,
    attention.attend: lambda *_, **__: tiled_attention.forward,
    attention.attend_backward: lambda *_, **__: tiled_attention.backward,
    cached_attention.cached_attention: _cached_attention,
    repeats.while_op: lambda *_, **__: repeats.interruptible,
    convolution.correlate: _correlate,
    convolution.correlate_kernel: _correlate_kernel,
    factorisations.cholesky: _if_small(small.cholesky),
    factorisations.qr: lambda a, **_: small.qr if small.applies_to_qr(a.spec) else None,
    solves.inv: _if_small(small.inv),
    solves.lu: _if_small(small.lu),
    solves.solve: _if_small(small.solve),
    solves.solve_triangular: _if_small(small.solve_triangular),
    spectra.eigh_of_any_signs: _eigh,
    spectra.VALUES_ALONE[spectra.eigh, 0]: _eigvalsh,
}


def substitutes_for(narrow: NarrowTypes) -> Substitutes:
    correlate = partial(_correlate, has_dots=BFLOAT16 in narrow.multiplied)
    return {**SUBSTITUTES, convolution.correlate: correlate}
