"""A row for each NumPy function: how to call it, and on what."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.linalg

from dlplugins import cond, grad, linalg, operation, scan, stop_gradient


class Row(NamedTuple):
    name: str
    function: Callable
    operands: tuple
    """A shape, for an array of normal numbers, or a function from a generator to an array."""
    reference: Callable | None = None
    """If the function cannot simply be called on arrays."""
    smooth: bool = True


ROWS = []
LAPACK_ROWS = []
SHAPES = [(3, 5), (), (1,), (0, 2), (2, 1, 19)]


def row(name, function, *operands, **options):
    ROWS.append(Row(name, function, operands, **options))


def linalg_row(name, function, *operands, **options):
    """One that calls LAPACK."""
    row(name, function, *operands, **options)
    LAPACK_ROWS.append(name)


def between(low, high, shape=(3, 5)):
    return lambda rng: rng.uniform(low, high, shape)


def away_from_zero(*shape):
    """For divisors, since a quotient has a step between any two numbers close to 0."""
    return lambda rng: rng.uniform(0.2, 3, shape) * rng.choice([-1, 1], shape)


def whole(low, high, shape=(3, 5), dtype=np.int64):
    return lambda rng: rng.integers(low, high, shape).astype(dtype)


def flags(shape=(3, 5)):
    return lambda rng: rng.random(shape) < 0.5


def definite(*batch, n=3):
    def make(rng):
        root = rng.normal(size=(*batch, n, n))
        return root @ root.mT + np.diag(np.arange(1.0, n + 1))

    return make


def names(text):
    return [(name, getattr(np, name)) for name in text.split()]


for name, function in names(
    """negative positive absolute fabs sign square exp exp2 expm1 sin cos tan arctan sinh cosh tanh
    arcsinh cbrt floor ceil trunc rint fix round around deg2rad rad2deg radians degrees conjugate
    real copy sinc isfinite isnan isinf isposinf isneginf signbit logical_not nan_to_num"""
):
    for shape in SHAPES:
        row(f"{name}{shape}", function, shape)
for name, function in names("sqrt log log2 log10 log1p reciprocal"):
    row(name, function, between(0.2, 3))
    row(f"{name} of integers", function, whole(1, 9))
for name, function in names("arcsin arccos arctanh"):
    row(name, function, between(-0.9, 0.9))
row("arccosh", np.arccosh, between(1.2, 4))
for name, function in names(
    """add subtract multiply divide maximum minimum fmax fmin hypot arctan2 logaddexp logaddexp2
    copysign nextafter heaviside remainder fmod floor_divide divmod less less_equal greater
    greater_equal equal not_equal isclose logical_and logical_or logical_xor"""
):
    row(name, function, away_from_zero(3, 5), away_from_zero(3, 5))
    row(f"{name} broadcast", function, away_from_zero(2, 1, 11), away_from_zero(3, 1))
    row(
        f"{name} of a number",
        lambda x, function=function: (function(x, 0.7), function(-2, x)),
        away_from_zero(9),
    )
for name, function in names(
    """add subtract multiply divide maximum minimum remainder fmod floor_divide bitwise_and
    bitwise_or bitwise_xor left_shift right_shift less equal"""
):
    for dtype in (np.int8, np.uint8, np.int32, np.uint64):
        row(
            f"{name} of {dtype.__name__}",
            function,
            whole(-99, 99, 37, dtype),
            whole(-3, 9, 37, dtype),
        )
    row(
        f"{name} of mixed integers",
        function,
        whole(-99, 99, 9, np.int16),
        whole(0, 5, 9, np.uint32),
    )
for name, function in names("add multiply maximum minimum bitwise_and bitwise_xor greater"):
    row(f"{name} of booleans", function, flags(), flags())
for name, function in names("negative absolute sign invert square floor"):
    row(f"{name} of integers", function, whole(-9, 9, dtype=np.int16))
row("invert of booleans", np.invert, flags())
row("sin of int8", np.sin, whole(-9, 9, dtype=np.int8))
row("power", np.power, between(0.2, 3), (3, 5))
row("float_power", np.float_power, between(0.2, 3), (5,))
row(
    "power by literals", lambda x: [x**n for n in (0, 1, 2, 3, 5, -1, -2)] + [2**x], between(-3, -1)
)
row("power by fractions", lambda x: (x**0.5, x**-1.5), between(0.2, 3))
row("power of integers", np.power, whole(-4, 5), whole(0, 9))
row("operators", lambda a, b: (a // b, a % b, -a, +a, abs(a), a >= b, 3 - a, 3 / b), (4,), (4,))
row("bit operators", lambda a: (a & 6, 6 | a, a ^ 5, ~a, a << 2, a >> 1), whole(-50, 50))
row("dtype keyword", lambda a: np.add(a, a, dtype=np.float64), whole(0, 9))
row("dtype of a predicate", lambda a: np.greater(a, 0.5, dtype=bool), (9,))
row("round to decimals", lambda x: (np.round(x * 9, 1), (x * 99).round(-1)), (7,))
row("where", lambda a, b: np.where(a > 0, a * b, b), (3, 5), (5,))
row("where of numbers", lambda a: np.where(a > 0, 1, 2.5) * a, (3, 5))
row("clip", lambda x: (np.clip(x, -0.5, 0.7), x.clip(0.1), np.clip(x, None, 0.2)), (4, 6))
row("clip by a NaN", lambda x: (x.clip(math.nan), x.clip(max=math.nan)), (3,), smooth=False)
row("clip by a list of layers", lambda x, y: x.clip([y, -y]), (3, 2), ())
row(
    "isclose on integers",
    lambda a, b: (np.isclose(a, b, atol=3), np.isclose(a, 300), np.isclose(a > 2, b > 2)),
    whole(0, 6, dtype=np.uint8),
    whole(0, 6, dtype=np.uint8),
)
row(
    "nan_to_num with layers",
    lambda x, y: np.nan_to_num(x + np.array([0, math.nan, math.inf]), nan=y, posinf=[1, 2, 3]),
    (3,),
    (),
)
row("copies by keyword", lambda x: (np.copy(a=x), x.astype(dtype=float)), (3,))
row("clip by layers", np.clip, (4, 6), between(-1, 0.2, 6), between(-0.2, 1, (4, 1)))
row("astype", lambda x: (np.astype(x * 9, np.int16), x.astype(bool), x.astype(float)), (3, 5))
row("stop_gradient", stop_gradient, (3,), smooth=False)

for name, function in names(
    "sum mean prod max min amax amin var std ptp any all count_nonzero average"
):
    row(name, function, (3, 5))
    row(f"{name} of a scalar", function, ())
    for axis in (0, -1, (0, 2), (1,)):
        row(f"{name} on {axis}", lambda x, f=function, axis=axis: f(x, axis=axis), (3, 1, 21))
    row(f"{name} keepdims", lambda x, f=function: f(x.T, axis=1, keepdims=True), (2, 7, 3))
    row(f"{name} of integers", lambda x, f=function: f(x, axis=0), whole(-5, 5, dtype=np.int8))
for name, function in names("sum prod any all cumsum cumprod"):
    row(f"{name} of nothing", lambda x, f=function: f(x, axis=0), (0, 3))
for name, function in names("sum mean max min prod cumsum argmax"):
    row(f"{name} of booleans", lambda x, f=function: f(x, axis=1), flags())
for name, function in names("argmax argmin cumsum cumprod sort argsort"):
    for axis in (None, 0, -1):
        row(f"{name} on {axis}", lambda x, f=function, axis=axis: f(x, axis=axis), (4, 1, 11))
row("long sort", np.sort, (2, 40))
row(
    "sort with ties and NaN",
    lambda x: np.sort(np.where(x > 1, np.nan, x > 0).astype(x.dtype)),
    (9, 9),
    smooth=False,
)
row("argmax keepdims", lambda x: (x.argmax(keepdims=True), x.argmin(1, keepdims=True)), (3, 5))
row("argmax of ties", lambda x: x.argmax(1), whole(0, 2))
row("stable sort", lambda x: (np.sort(x, stable=True), np.argsort(x > 0, kind="stable")), (3, 20))
row(
    "reductions with dtype",
    lambda x: (x.sum(dtype=float), x.mean(0, float), x.prod(0, float)),
    whole(1, 5),
)
row("var with ddof", lambda x: (x.var(0, ddof=1), np.std(x, ddof=2)), (4, 5))
row("average weighted", lambda x, w: np.average(x, 0, w, returned=True), (3, 5), between(1, 2, 3))
row("average weighted whole", lambda x, w: np.average(x, weights=w), (3, 5), between(1, 2))
row(
    "diff", lambda x: (np.diff(x), np.diff(x, 2, 0), np.diff(x, prepend=0, append=x[:, :2])), (4, 5)
)
row("diff of booleans", np.diff, flags())

row(
    "reshape",
    lambda x: (x.reshape(5, -1), np.reshape(x.T, 15), x.reshape((5, 3), order="F")),
    (3, 5),
)
row("ravel", lambda x: (np.ravel(x.T), x.flatten(), x[::2].ravel("F")), (3, 5))
row("transpose", lambda x: (np.transpose(x), x.transpose(1, 2, 0), x.mT), (2, 3, 4))
row(
    "matrix_transpose", lambda x: (np.matrix_transpose(x), np.linalg.matrix_transpose(x)), (2, 3, 4)
)
row("swapaxes", lambda x: np.swapaxes(x, 0, -1), (2, 3, 4))
row("moveaxis", lambda x: np.moveaxis(x, (0, 1), (-1, 0)), (2, 3, 4))
row("squeeze", lambda x: (np.squeeze(x), x.squeeze(-1)), (1, 3, 1))
row("expand_dims", lambda x: np.expand_dims(x, (0, -1)), (3,))
row("atleast", lambda x: (np.atleast_1d(x[0]), np.atleast_2d(x), np.atleast_3d(x, x[None])), (3,))
row("broadcast_to", lambda x: np.broadcast_to(x, (2, 3, 4)), (3, 1))
row("broadcast_arrays", np.broadcast_arrays, (3, 1), (4,))
row("shape, ndim and size", lambda x: x * np.shape(x)[0] * np.ndim(x) * np.size(x, 1), (3, 5))
row("concatenate", lambda a, b: np.concatenate([a, b, np.ones((3, 0)), a], 1), (3, 5), (3, 2))
row("concatenate flat", lambda a, b: np.concatenate([a, b], axis=None), (3, 5), whole(0, 5))
row("append", np.append, (3,), (2, 2))
for name, function in names("stack vstack hstack dstack column_stack"):
    for shape in ((4,), (2, 3)):
        row(f"{name}{shape}", lambda a, b, f=function: f([a, b, a]), shape, shape)
for name, function in names("split array_split vsplit hsplit dsplit"):
    row(name, lambda x, f=function: (f(x, 2), f(x, [1, 3, 9])), (4, 6, 2))
row("array_split unevenly", lambda x: np.array_split(x, 3, axis=1), (2, 7))
row("unstack", lambda x: np.unstack(x, axis=1), (3, 2))
row("tile", lambda x: (np.tile(x, 2), np.tile(x, (2, 1, 3))), (3, 2))
row("repeat", lambda x: (np.repeat(x, 2), x.repeat(3, 0), np.repeat(x, [2, 0, 1], 0)), (3, 2))
row("flip", lambda x: (np.flip(x), np.flip(x, 1), np.flipud(x), np.fliplr(x)), (3, 19))
row("roll", lambda x: (np.roll(x, 4), np.roll(x, (1, -7), (0, 1))), (3, 5))
for mode in ("constant", "edge", "reflect", "symmetric", "wrap"):
    row(
        f"pad {mode}",
        lambda x, mode=mode: (np.pad(x, 1, mode), np.pad(x, ((0, 4), (2, 1)), mode)),
        (3, 5),
    )
row(
    "pad with layers",
    lambda x, y: (np.pad(x, 1, constant_values=y), np.pad(x, 1, constant_values=(0, y))),
    (3, 5),
    (),
)
row("pad with values", lambda x: np.pad(x, (1, 2), constant_values=((1, 2), (3, 4))), (3, 5))
for k in (-1, 0, 2, 9):
    row(
        f"triangles {k}",
        lambda x, k=k: (np.tril(x, k), np.triu(x, k), np.tril(x[0, 0], k)),
        (2, 3, 5),
    )
    row(
        f"diagonals {k}", lambda x, k=k: (np.diag(x[0], k), np.diag(x, k), np.diag(x.T, -k)), (3, 5)
    )
    row(f"trace {k}", lambda x, k=k: (np.trace(x, k), np.diagonal(x, k, 2, 0)), (3, 2, 4))
row(
    "like",
    lambda x: (np.zeros_like(x) + x, np.ones_like(x, int), np.full_like(x, 2.5, shape=2)),
    (3,),
)
row("empty_like", lambda x: np.empty_like(x)[:0], (3,))

KEYS = [
    1,
    (-1, 2),
    np.s_[::-2, 1:],
    np.s_[..., None, 1],
    np.s_[2:2],
    np.s_[None, :, None],
    [2, 0, 2, 2],
    np.s_[:, [1, -1]],
    np.s_[[0, 1], :, [1, 2]],
    np.s_[:, [[0], [3]], [1, 2, 1]],
    np.s_[1, :, [0, 0]],
    np.s_[:, 0, None, [1, 2]],
    np.array([True, False, True]),
    np.s_[:, np.arange(20).reshape(4, 5) % 3 == 0],
    True,
    [],
]


def assigned(x, key, values, add):
    x = x.copy()
    np.add.at(x, key, values) if add else operator.setitem(x, key, values)
    return x


for number, key in enumerate(KEYS):
    picked = np.zeros((3, 4, 5))[key].shape
    row(f"index {number}", lambda x, key=key: x[key], (3, 4, 5))
    row(
        f"assign {number}",
        lambda x, v, key=key: (x.at[key].set(v), x.at[key].add(v), x.at[key].set(1.5)),
        (3, 4, 5),
        picked,
        reference=lambda x, v, key=key: (
            assigned(x, key, v, False),
            assigned(x, key, v, True),
            assigned(x, key, 1.5, False),
        ),
    )
row("index by a layer", lambda x, at: (x[at], x[:, at[0]]), (4, 6), whole(-4, 4, dtype=np.int8))
row("take", lambda x, at: (np.take(x, at), x.take(at, 1)), (4, 6), whole(0, 6))
row("take by booleans", lambda x, at: (x.take(at), x.take([True, False], 1)), (2, 2), flags())
row("take_along_axis", lambda x, at: np.take_along_axis(x, at, 1), (3, 6), whole(0, 6))

for left, right in [
    ((3, 5), (5, 4)),
    ((5,), (5, 4)),
    ((3, 5), (5,)),
    ((5,), (5,)),
    ((2, 3, 5), (5, 4)),
    ((2, 1, 3, 5), (4, 5, 2)),
    ((3, 0), (0, 4)),
    ((1, 1), (1, 1)),
    ((13, 17), (17, 35)),
]:
    row(f"matmul {left} {right}", np.matmul, left, right)
    row(f"dot {left} {right}", np.dot, left, right)
row("matmul of integers", np.matmul, whole(-9, 9, dtype=np.int32), whole(-9, 9, (5, 9), np.int8))
row("matmul of booleans", np.matmul, flags(), flags((5, 2)))
row("dot of a scalar", np.dot, (), (3,))
row("inner", np.inner, (2, 5), (3, 5))
row("outer", lambda a, b: (np.outer(a, b), np.linalg.outer(a[0], b)), (2, 2), (3,))
row("vdot", lambda a, b: (np.vdot(a, b), np.vecdot(a, b)), (2, 3), (2, 3))
row("kron", np.kron, (2, 3), (2,))
row(
    "products with a list of layers",
    lambda x, y: [each(x, [y, -y]) for each in (np.outer, np.vdot, np.kron)],
    (2,),
    (),
)
row("average of a number", lambda w: np.average(2.0, weights=w), between(1, 2, ()))
row("size of several axes", lambda x: x / np.size(x, (0, -1)), (2, 3, 4), reference=lambda x: x / 8)
linalg_row(
    "cofactors",
    lambda a: grad(np.linalg.det(a).sum(), a),
    definite(2, n=4),
    reference=lambda a: np.linalg.det(a)[:, None, None] * np.linalg.inv(a).mT,
)
row(
    "tensordot",
    lambda a, b: (np.tensordot(a, b), np.tensordot(a, b, ([2, 1], [1, 0]))),
    (2, 3, 4),
    (3, 4, 5),
)
for subscripts, *shapes in [
    ("ij,jk", (3, 4), (4, 2)),
    ("ii", (3, 3)),
    ("iij->ji", (3, 3, 2)),
    ("ij->", (3, 2)),
    ("bij,bjk,bkl->lbi", (2, 3, 4), (2, 4, 5), (2, 5, 2)),
    ("...a,...a->...", (2, 1, 4), (3, 4)),
    ("i,j,->ji", (3,), (2,), ()),
    ("ij,ij->i", (3, 1), (3, 4)),
    ("ab,cd->ad", (2, 3), (4, 5)),
]:
    row(f"einsum {subscripts}", lambda *xs, s=subscripts: np.einsum(s, *xs), *shapes)

for order in (None, 1, 2, 3, 0, -1, math.inf, -math.inf):
    row(f"vector norm {order}", lambda x, order=order: np.linalg.norm(x, order, axis=1), (3, 5))
for order in (None, "fro", 1, -1, math.inf):
    row(
        f"matrix norm {order}",
        lambda x, order=order: np.linalg.norm(x, order, keepdims=True),
        (3, 5),
    )
linalg_row(
    "solve", lambda a, b: (np.linalg.solve(a, b), np.linalg.solve(a, b[:, 0])), definite(2), (3, 2)
)
for name in ("inv", "det", "slogdet", "cholesky", "eigvalsh"):
    linalg_row(name, getattr(np.linalg, name), definite())
    linalg_row(f"{name} batched", getattr(np.linalg, name), definite(2))
linalg_row("cholesky upper", lambda a: np.linalg.cholesky(a, upper=True), definite())
linalg_row("eigh", lambda a: [part**2 for part in np.linalg.eigh(a, "U")], definite(2))

TALL, WIDE = (2, 4, 2), (2, 3)


def scipy_row(name, function, *operands):
    ours, theirs = (partial(function, library) for library in (linalg, scipy.linalg))
    linalg_row(name, ours, *operands, reference=theirs)


def squared(parts):
    """The signs of vectors are arbitrary."""
    return [part**2 for part in parts]


def spans(a):
    """Only the span of the columns that complete a basis is determined."""
    bases = np.linalg.svd(a).U, np.linalg.svd(a.T).Vh.T, np.linalg.qr(a, "complete").Q
    return [each[:, 2:] @ each[:, 2:].T for each in bases]


def sines_of_spectra(a):
    (w, v), (u, s, vh) = np.linalg.eigh(a), np.linalg.svd(a[..., :2], full_matrices=False)
    return v * np.sin(w)[..., None, :] @ v.mT, u * np.sin(s)[..., None, :] @ vh


linalg_row("functions of eigh and svd", sines_of_spectra, (2, 3, 3))


def polar(a):
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    return u @ vh


def on_each_shape(name, function):
    linalg_row(name, lambda *matrices: list(map(function, matrices)), TALL, WIDE)


on_each_shape("svd", lambda a: squared(np.linalg.svd(a, full_matrices=False)))
on_each_shape("qr", np.linalg.qr)
on_each_shape("polar factor", polar)
on_each_shape("pinv", np.linalg.pinv)
linalg_row("complete bases", spans, (3, 2))
linalg_row("svdvals", lambda a: (np.linalg.svdvals(a), np.linalg.svd(a, compute_uv=False)), TALL)
linalg_row("pinv with a cutoff", lambda a: np.linalg.pinv(a * [9, 3, 0.5], 0.15), (4, 3))
linalg_row("lstsq", lambda a, b: np.linalg.lstsq(a, b), (4, 2), (4, 3))
linalg_row("lstsq wide", lambda a, b: np.linalg.lstsq(a, b), WIDE, (2,))
linalg_row(
    "spectral norms",
    lambda a: [np.linalg.norm(a, order, (2, 0), keepdims=True) for order in (2, -2, "nuc")],
    (2, 2, 3),
)
linalg_row(
    "derivative of the nuclear norm",
    lambda a: grad(np.linalg.matrix_norm(a, ord="nuc"), a),
    (3, 3),
    reference=polar,
)
linalg_row(
    "derivative of the polar factor",
    lambda a: grad((polar(a) * a).sum(), a),
    (3, 2),
    reference=polar,
)
linalg_row("negative matrix_power", lambda a: np.linalg.matrix_power(a, -2), definite(2))
scipy_row(
    "solve_triangular",
    lambda library, a, b: (
        library.solve_triangular(a, b),
        library.solve_triangular(a, b[:, 0], "T", lower=True, unit_diagonal=True),
    ),
    definite(),
    (3, 2),
)
scipy_row(
    "cho_solve",
    lambda library, a, b: [library.cho_solve(library.cho_factor(a, low), b) for low in (0, 1)],
    definite(),
    (3,),
)
scipy_row("expm", lambda library, a: library.expm(a), (2, 3, 3))
row("matrix_power", lambda a: [np.linalg.matrix_power(a, n) for n in (0, 1, 5)], (2, 3, 3))
row("cross", lambda a, b: (np.cross(a, b, 0, 1, 1), np.linalg.cross(a.T, b)), (3, 2), (1, 3))
row(
    "vector_norm",
    lambda x: [np.linalg.vector_norm(x, axis=(0, 2), ord=order) for order in (2, 3, math.inf)],
    (2, 3, 2),
)


def looped(c, xs, w):
    ys = []
    for x in xs:
        c = np.tanh(c @ w + x)
        ys.append(c.sum())
    return c, np.array(ys)


@operation
def two_results(x):
    return np.sin(x), x * x


def step(w):
    return lambda c, x: (np.tanh(c @ w + x), np.tanh(c @ w + x).sum())


row("operation", two_results, (3,), reference=lambda x: (np.sin(x), x * x))
row("scan", lambda c, xs, w: scan(step(w), c, xs), (3,), (4, 3), (3, 3), reference=looped)
row(
    "cond",
    lambda a, b: [cond(test, lambda x: np.exp(x) * b, np.sin, a) for test in (a[0] > 0, a[0] <= 0)],
    (3,),
    (3,),
    reference=lambda a, b: [np.exp(a) * b if test else np.sin(a) for test in (a[0] > 0, a[0] <= 0)],
)
