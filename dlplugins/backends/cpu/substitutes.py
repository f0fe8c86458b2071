"""The algorithms that a CPU runs in place of a composite's own body, or of a call to LAPACK."""

from collections.abc import Callable

from dlplugins.compiler.simplify import Substitutes
from dlplugins.graph.op_types import Composite
from dlplugins.graph.spec import Shape, Spec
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


def _attention(q: Spec, k: Spec, v: Spec, *_: Spec, **__: object) -> Composite | None:
    return attention.long_attention if attention.is_long(q, k, v) else None


def _cached_attention(q: Spec, k: Spec, v: Spec, *_: Spec, **__: object) -> Composite | None:
    return cached_attention.in_tiles if cached_attention.has_tiles(q, k, v) else None


def _correlate(x: Spec, kernel: Spec, slides: Slides) -> Composite | None:
    applies = winograd.applies(x, kernel.shape[-1], kernel.shape[1:-2], slides)
    return winograd.correlate if applies else None


def _correlate_kernel(x: Spec, delta: Spec, slides: Slides, sizes: Shape) -> Composite | None:
    applies = winograd.applies(x, delta.shape[-1], sizes, slides)
    return winograd.correlate_kernel if applies else None


def _if_small(composite: Composite) -> Callable[..., Composite | None]:
    return lambda *specs, **_: composite if small.applies(*specs) else None


def _if_cached(composite: Composite) -> Callable[..., Composite | None]:
    return lambda a: composite if native_eigh.applies(a) else None


SUBSTITUTES: Substitutes = {
    attention.attention: _attention,
    attention.attend: lambda *_, **__: tiled_attention.forward,
    attention.attend_backward: lambda *_, **__: tiled_attention.backward,
    cached_attention.cached_attention: _cached_attention,
    repeats.while_op: lambda *_, **__: repeats.interruptible,
    convolution.correlate: _correlate,
    convolution.correlate_kernel: _correlate_kernel,
    factorisations.cholesky: _if_small(small.cholesky),
    solves.inv: _if_small(small.inv),
    solves.lu: _if_small(small.lu),
    solves.solve: _if_small(small.solve),
    solves.solve_triangular: _if_small(small.solve_triangular),
    spectra.eigh_of_any_signs: _if_cached(native_eigh.eigh),
    spectra.VALUES_ALONE[spectra.eigh, 0]: _if_cached(native_eigh.eigvalsh),
}
