"""`V * f(w) @ V.T` and `U * f(s) @ Vh`, with the derivatives of Daleckii and Krein.

Their vectors turn by the divided differences of `f`, which at a tie are its slope. The deltas of
the vectors alone do not tell that slope, so these products are recognised as they are built.
"""

import numpy as np

from dlplugins.core.errors import DLPluginsError
from dlplugins.graph.differentiation import push_forward
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_node
from dlplugins.graph.op_types import Composite, LazyDeltas, pick
from dlplugins.graph.program import flatten
from dlplugins.graph.spec import Value
from dlplugins.ops import shapes
from dlplugins.ops.elementwise import cast, chain, divide, multiply
from dlplugins.ops.linalg.lapack import diagonal_of, from_lower, on_diagonal
from dlplugins.ops.linalg.rotations import largest, noise_of, pairs
from dlplugins.ops.linalg.spectra import eigh, svd
from dlplugins.ops.products import matmul


def _ramp(values: Value) -> Value:
    return cast(shapes.arange(values.shape[-1]), values.dtype)


def _quotient(
    rises: tuple[Value, Value], runs: tuple[Value, Value], slope: Value, values: Value
) -> Value:
    """Of the two sums; or `slope`, where the run is short and that explains the rise to rounding."""
    rise, run, eps = np.add(*rises), np.add(*runs), float(np.finfo(values.dtype).eps)
    sizes = np.maximum(*map(np.abs, rises)) + np.abs(slope) * largest(values)
    is_short = np.abs(run) <= eps ** (1 / 3) * largest(values)
    is_limit = is_short & (np.abs(rise - slope * run) <= 4 * eps * sizes)
    is_tied = np.abs(run) <= noise_of(np.maximum(*map(np.abs, runs)))
    return np.where(is_limit, slope, rise / np.where(is_limit, 1, np.where(is_tied, 0, run)))


def _differences(f: Value, even: Value, ramped: Value, values: Value) -> Value:
    """0 on the diagonal. `even` and `ramped` are the tangents of `f` as the values all rise by 1,
    and by their positions. What any two have in common, such as a sum that divides `f`, cancels.
    """
    same, (i, j) = on_diagonal(values.shape[-1]), pairs(_ramp(values))
    apart = np.subtract(*pairs(ramped)) - np.subtract(*pairs(even)) * (i + j) * 0.5
    (f_i, f_j), (w_i, w_j) = pairs(f), pairs(values)
    runs = np.where(same, w_j + 1 + np.abs(w_j), w_i), -w_j
    return np.where(same, 0, _quotient((f_i, -f_j), runs, apart / np.where(same, 1, i - j), values))


@Composite
def _of_eigenvalues(a: Value, f: Value, even: Value, ramped: Value, w: Value, v: Value) -> Value:
    return v * f[..., None, :] @ v.mT


@_of_eigenvalues.derivative
def _(
    delta: Value, out: Value, a: Value, f: Value, even: Value, ramped: Value, w: Value, v: Value
) -> LazyDeltas:
    turned = v.mT @ delta @ v
    inner = chain((turned + turned.mT) * 0.5, _differences(f, even, ramped, w))
    return [lambda: from_lower(v @ inner @ v.mT), diagonal_of(turned), *[None] * 4]


@Composite
def _of_singular_values(
    a: Value, f: Value, even: Value, ramped: Value, u: Value, s: Value, vh: Value
) -> Value:
    return u * f[..., None, :] @ vh


@_of_singular_values.derivative
def _(delta: Value, out: Value, a: Value, *operands: Value) -> LazyDeltas:
    f, even, ramped, u, s, vh = operands
    if is_wide := a.shape[-2] < a.shape[-1]:
        delta, u, vh = delta.mT, vh.mT, u.mT
    turned = u.mT @ (carried := delta @ vh.mT)
    sums = _quotient(pairs(f), pairs(s), np.add(*pairs(even)) * 0.5, s)
    inner = chain(turned + turned.mT, _differences(f, even, ramped, s))
    inner = inner + chain(turned - turned.mT, np.where(on_diagonal(s.shape[-1]), 0, sums))
    of_a = u @ inner * 0.5
    if a.shape[-2] != a.shape[-1]:
        of_a = of_a + chain(carried - u @ turned, diagonal_of(sums)[..., None, :])
    return [lambda: (of_a @ vh).mT if is_wide else of_a @ vh, diagonal_of(turned), *[None] * 5]


def _part(x: Node) -> tuple[Node, object] | None:
    return (x.operands[0], dict(x.params)["part"]) if x.op is pick else None


def _diagonal(x: Node) -> Node | None:
    """The `v` of `np.diag(v)`."""
    if x.op is not shapes.reshape or (flat := x.operands[0]).op is not shapes.embed:
        return None
    v, (span, *_) = flat.operands[0], dict(flat.params)["region"]
    is_diagonal = v.shape * 2 == x.shape and (span.start, span.step) == (0, x.shape[0] + 1)
    return v if is_diagonal else None


def _scaled(x: Node, axis: int) -> tuple[Node, Node] | None:
    """The matrix and the scales, if each of its columns, or with -2 of its rows, has one."""
    if x.op in (multiply, divide):
        for matrix, scales in [x.operands, x.operands[::-1]][: 1 + (x.op is multiply)]:
            if matrix.spec == x.spec and (1, 1, *scales.shape)[-3 - axis] == 1:
                return matrix, scales
    if x.op is matmul and (scales_of := _diagonal(x.operands[axis])) is not None:
        matrix = x.operands[-3 - axis]
        return (matrix, scales_of) if matrix.spec == x.spec else None
    return None


def _tangents(f: Value, a: Node, whole: Node, values: Value) -> list[Value]:
    """By the values of any call that decomposes `a` as `whole` does."""
    program, nodes, _ = flatten([as_node(f)], is_known=lambda node: node.birth <= a.birth)
    slots = [
        slot
        for slot, node in enumerate(nodes)
        if (part := _part(node)) and part[0].op is whole.op and part[0].operands[0] is a
        if part[1] == whole.op.values_part
    ]
    found = []
    for seed in (np.ones_like(values), np.ones_like(values) * _ramp(values)):
        (tangent,) = push_forward(program, (), dict.fromkeys(slots, seed), nodes.__getitem__)[1]
        found.append(np.zeros_like(values) if tangent is None else tangent)
    return found


def as_spectral(left: Node, right: Node) -> tuple[Value, tuple[Node, ...]] | None:
    """Their product and the nodes that it skips, if it scales the vectors of one decomposition."""
    for axis, side in ((-1, left), (-2, right)):
        if (found := _scaled(side, axis)) is None:
            continue
        u, vh = (found[0], right) if axis == -1 else (left, found[0])
        if (part := _part(u)) is None or (whole := part[0]).op not in (eigh, svd) or not u.size:
            continue
        if whole.op is eigh:
            swapped = (*range(u.ndim - 2), u.ndim - 1, u.ndim - 2)
            is_turned = vh.op is shapes.transpose and dict(vh.params)["axes"] == swapped
            is_pair = part[1] == 1 and is_turned and vh.operands[0] is u
        else:
            is_pair = part[1] == 0 and _part(vh) == (whole, 2) and u.shape[-1] == vh.shape[-2]
        if not is_pair:
            continue
        a, values = whole.operands[0], pick(whole, part=whole.op.values_part)
        scales = cast(found[1], u.dtype)
        if scales.ndim > 1:
            scales = scales.squeeze(-3 - axis)
        f = np.broadcast_to(1 / scales if side.op is divide else scales, values.shape)
        try:
            tangents = _tangents(f, a, whole, values)
        except DLPluginsError:  # It has no forward mode.
            return None
        skipped = u, vh, side, *side.operands[axis:][: side.op is matmul]
        if whole.op is eigh:
            return _of_eigenvalues(a, f, *tangents, values, u), skipped
        return _of_singular_values(a, f, *tangents, u, values, vh), skipped
    return None
