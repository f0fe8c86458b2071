"""Linear algebra beyond the table's small, regular matrices."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import scipy.linalg

from dlplugins import (
    DLPluginsError,
    DTypeError,
    LinAlgError,
    ShapeError,
    grad,
    hessian,
    jvp,
    linalg,
    symbolic,
)
from dlplugins.backends.cpu.plan import Plan
from dlplugins.compiler.simplify import simplify
from dlplugins.graph.program import flatten
from dlplugins.ops.linalg import Lapack
from dlplugins.ops.linalg.spectra import VALUES_ALONE
from dlplugins.testing import check_gradients
from tests.helpers import context, natively
from tests.ops.table import polar, sines_of_spectra, spans, squared
from tests.ops.test_table import leaves
from tests.sizes.support import assert_shared

PLAIN = context(machine="numpy", dtype="float64")
la = np.linalg


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def orthogonal(rows, columns):
    return la.qr(normal(rows, columns)).Q


def gradient(function, a):
    a = PLAIN.constant(np.asarray(a, float))
    return grad(function(a), a).predict()


def assert_close(found, expected, tolerance=1e-9):
    for ours, theirs in zip(leaves(found), leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (np.shape(theirs), np.asarray(theirs).dtype)
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance * largest)


def regular(*leading, side):
    """Well conditioned, and with rows that must be swapped."""
    return np.roll(normal(*leading, side, side) / side + np.eye(side), 1, -2)


def systems(a, b, library=linalg):
    definite = a @ a.mT
    factor = la.cholesky(definite)
    return [
        *(la.solve(a, b), la.inv(a), la.det(a), *la.slogdet(a), factor, la.solve(factor.mT, b)),
        library.solve_triangular(definite, b, "T"),
        library.expm(a * 3),
    ]


def decompositions(a):
    found = squared([*la.svd(a, full_matrices=False), *la.qr(a), la.eigh(a @ a.mT).eigenvalues])
    return [*found, la.pinv(a), polar(a)]


# Of the matrices and of the right sides, with a side: single, broadcast, shared, and small.
STACKS = [((), (), 19), ((2, 1), (2,), 17), ((), (3,), 17), ((4,), (), 3)]


@pytest.mark.parametrize(("of_a", "of_b", "side"), STACKS)
def test_each_way_to_solve_matches_numpy_and_finite_differences(of_a, of_b, side):
    arrays = regular(*of_a, side=side), normal(*of_b, side, 1 + len(of_b))
    for dtype, tolerance in ((np.float64, 1e-10), (np.float32, 1e-4)):
        a, b = (each.astype(dtype) for each in arrays)
        found = PLAIN.predict(systems(PLAIN.constant(a), PLAIN.constant(b)))
        assert_close(found, systems(a, b, scipy.linalg), tolerance)
    check_gradients(systems, *arrays, order=1)


@pytest.mark.parametrize("leading", [(), (19,)])
def test_small_systems_stay_in_native_code(leading):
    hp = context(machine="numpy", dtype="float64")
    a, b = hp.constant(regular(*leading, side=5)), hp.constant(normal(5, 2))
    found = systems(a, b)[:2]
    found.append(grad(found[0].sum() + la.slogdet(a).logabsdet.sum(), a))
    expected = hp.predict(found)
    with pytest.MonkeyPatch.context() as patch:
        for op in calls_of(found):
            patch.setattr(op, "evaluate", None)
        assert_close(natively(hp, found), expected)


@pytest.mark.parametrize("shape", [(20, 17), (2, 3, 18)])
def test_large_decompositions_match_numpy(shape):
    for dtype, tolerance in ((np.float64, 1e-10), (np.float32, 1e-3)):
        a = normal(*shape).astype(dtype)
        assert_close(PLAIN.predict(decompositions(PLAIN.constant(a))), decompositions(a), tolerance)


def test_only_the_span_of_a_complement_has_a_derivative():
    a = normal(18, 2)
    assert_close(PLAIN.predict(spans(PLAIN.constant(a))), spans(a))
    check_gradients(spans, normal(5, 2), modes=["reverse"])
    check_gradients(lambda a: la.svd(a).U[:, :2] ** 2, normal(5, 2))
    assert np.isnan(gradient(lambda a: la.svd(a).U[0, 3], a)).all()
    layer = PLAIN.constant(a)
    assert np.isnan(jvp(la.qr(layer, "complete").Q[0, 3], layer, normal(2, 18).T).predict())


def calls_of(layers):
    program = simplify(flatten(layers).program)
    return Counter(op for op, *_ in program.instructions if isinstance(op, Lapack))


def test_a_factorisation_serves_every_use_and_every_gradient():
    a, b = PLAIN.constant(regular(side=3)), normal(3)

    def factorisations(loss):
        calls = calls_of([loss, grad(loss, a)]).items()
        return {op.name: n for op, n in calls if op.name in ("lu", "cholesky", "svd")}

    assert factorisations(la.solve(a, b).sum() + la.slogdet(a)[1] + la.det(a)) == {"lu": 1}
    factor = la.cholesky(a)
    assert factorisations(la.solve(factor.T, la.solve(factor, b)).sum()) == {"cholesky": 1}
    assert factorisations(la.norm(a, 2) + la.norm(a, "nuc") + la.pinv(a).sum()) == {"svd": 1}


@pytest.mark.parametrize("side", [3, 17])
def test_values_alone_are_computed_without_vectors(side):
    hp = context(machine="numpy", dtype="float64")
    a = hp.constant(normal(2, side, side))
    values = [la.svdvals(a[:, 1:]), la.eigvalsh(a)]
    assert set(calls_of(values)) == set(VALUES_ALONE.values())
    expected = hp.predict(values)
    assert_close(natively(hp, values), expected)


def runs_in_python(layers):
    return bool(Plan(flatten(layers).program).callbacks)


@pytest.mark.parametrize(
    ("side", "dtype"), [(1, "f4"), (3, "f8"), (17, "f4"), (70, "f8"), (141, "f8")]
)
def test_the_native_eigensolver(side, dtype):
    x, q = normal(side, side), orthogonal(side, side)
    spectra = np.logspace(0, -20, side), np.arange(side) % 2 * 1e30
    kinds = [x + x.T, x * 0, x * 0 + 1, x[:, :2] @ x[:, :2].T * 1e-30, np.diag(x[0])]
    a = np.array([*kinds, *(q * each @ q.T for each in spectra)], dtype)
    hp = context(machine="numpy", dtype=dtype)
    w, v = la.eigh(hp.constant(np.tril(a)))
    layers = [w, v * w[:, None] @ v.mT, v.mT @ v * (v.mT @ v), la.eigvalsh(hp.constant(a[0]))]
    assert not runs_in_python(layers)
    values, whole, squares, alone = natively(hp, layers)
    tolerance = 20 * side**0.5 * np.finfo(dtype).eps
    sizes = np.abs(expected := la.eigvalsh(a.astype(float))).max(-1, keepdims=True)
    assert (np.abs(values - expected) <= tolerance * sizes).all()
    assert (np.abs(whole - a) <= tolerance * sizes[..., None]).all()
    assert (np.abs(alone - expected[0]) <= tolerance * sizes[0]).all()
    assert np.abs(squares - np.eye(side)).max() <= tolerance
    if side > 128:  # Threads share one matrix.
        vectors = [abs(la.eigh(hp.constant(x)).eigenvectors) for x in (a[0], a[:1])]
        shared, whole = natively(hp, vectors)
        assert np.array_equal(shared, whole[0])


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (5, 3), (2, 4)])
def test_small_qr_in_native_code(rows, columns):
    x = normal(rows, columns)
    a = np.array([x, x * 1e-200, x * 1e200, x * 0, np.triu(x), x * (np.arange(columns) != 0)])
    for mode in ("reduced", "complete"):
        layers = list(la.qr(PLAIN.constant(a), mode))
        assert not runs_in_python(layers)
        for ours, theirs in zip(natively(PLAIN, layers), la.qr(a, mode), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-10, 1e-14 * (abs(theirs).max() < 9))


def test_eigenvectors_whose_signs_are_seen_are_lapacks():
    a = PLAIN.constant(normal(2, 3, 3))
    w, v = la.eigh(a)
    for seen in (
        v,
        v.mT @ v,
        v @ v,
        v[0] @ v[1].T,
        (v * v.mT).sum(),
        v**3,
        abs(v + 1),
        abs(v + v.mT),
    ):
        assert runs_in_python([seen])
    hidden = [abs(v), v**2, v * np.copysign(1, normal(1, 3) @ v), grad(np.sin(w).sum(), a)]
    assert not runs_in_python(hidden)
    assert_close(natively(PLAIN, hidden), PLAIN.predict(hidden))


def test_a_solve_by_a_factor_has_the_whole_gradient_by_that_factor():
    factor = la.cholesky(PLAIN.constant(np.eye(3) + 1))
    expected = gradient(lambda x: la.solve(x, normal(3)).sum(), factor.predict())
    assert_close(grad(la.solve(factor, normal(3)).sum(), factor).predict(), expected)


TIED = {
    "identity": np.eye(3),
    "rotation": orthogonal(3, 3),
    "tall": 2 * orthogonal(4, 3),
    "wide": (orthogonal(4, 3) * [1, 1, 3]).T,
}


@pytest.mark.parametrize("name", TIED)
def test_derivatives_that_exist_at_tied_singular_values(name):
    a = TIED[name]
    check_gradients(lambda a: (polar(a), la.norm(a, "nuc"), la.pinv(a)), a)
    check_gradients(lambda a: la.pinv(a, 0.1), a)
    check_gradients(lambda a: np.exp(la.svdvals(a)).sum(), a, order=1)

    def spelt_otherwise(a):
        u, _, vh = la.svd(a, full_matrices=False)
        return vh.T @ u.T

    check_gradients(spelt_otherwise, a, order=1, modes=["reverse"])


def test_tied_eigenvalues_spare_spans_and_other_vectors():
    def projection(a):
        vectors = la.eigh(a).eigenvectors[:, :2]
        return vectors @ vectors.T

    def largest(a):
        values, vectors = la.eigh(a)
        return values[2] * vectors[:, 2] ** 2

    for q in (np.eye(3), orthogonal(3, 3)):
        check_gradients(projection, q * [1, 1, 3] @ q.T, order=1, modes=["reverse"])
        check_gradients(largest, q * [1, 1, 3] @ q.T, order=1)


SPELLINGS = [
    lambda u, f, vh: u * f @ vh,
    lambda u, f, vh: u / (1 / (f + 9))[None] @ vh - 9 * (u * 1 @ vh),
    lambda u, f, vh: u @ np.diag(f) @ vh,
    lambda u, f, vh: u @ (f[:, None] * vh),
]


@pytest.mark.parametrize("values", [[1, 1, 1], [0, 0, 2], [1, 1 + 1e-11, 1 + 1e-5], [-1, 1, 2]])
def test_a_function_of_a_symmetric_matrix_at_ties(values):
    q, delta = orthogonal(3, 3), normal(3, 3)
    start = q * values @ q.T
    slope = scipy.linalg.expm_frechet(start, (delta + delta.T) / 2)[1]
    for spelling in SPELLINGS:
        a = PLAIN.constant(start)
        w, v = la.eigh((a + a.T) / 2)
        assert_close(grad(np.sum(spelling(v, np.exp(w), v.T) * delta), a).predict(), slope)

    def normalised(a):
        v, f = la.eigh(a).eigenvectors, np.exp(la.eigvalsh(a))
        return v * (f / f.sum()) @ v.T

    check_gradients(normalised, start, order=1)


@pytest.mark.parametrize("a", [*TIED.values(), np.diag([1.0, 0, 0]), np.eye(3, 2) * [1, 0]])
def test_a_function_of_singular_values_at_ties(a):
    def shrunk(a):
        u, s, vh = la.svd(a, full_matrices=False)
        return [spelling(u, np.tanh(s), vh) for spelling in (SPELLINGS[0], *SPELLINGS[2:])]

    check_gradients(shrunk, a, order=1)


def test_functions_of_matrices_at_a_tie_natively_and_by_their_vectors():
    a = PLAIN.constant(np.eye(3))
    slope = grad(sum(np.cos(each).sum() for each in sines_of_spectra(a)), a)
    assert np.isfinite(slope.predict()).all()
    assert_close(natively(PLAIN, slope), slope.predict())
    assert not np.isfinite(hessian(sines_of_spectra(a)[0].sum(), a).predict()).all()
    w, v = la.eigh(PLAIN.constant(normal(3, 3)))
    assert_close(grad(np.trace(v * w @ v.T), v).predict(), (2 * v * w).predict())


def by_svd(a):
    u, s, vh = la.svd(a, full_matrices=False)
    return np.einsum("ij,j,jk->ik", u, s, vh)


def by_eigh(a):
    values, vectors = la.eigh(a)
    return np.einsum("ij,j,kj->ik", vectors, values, vectors)


@pytest.mark.parametrize(
    ("function", "a"),
    [
        *((by_svd, a) for a in (*TIED.values(), np.diag([1.0, 0, 0]), np.eye(3, 2) * [1, 0])),
        *((by_eigh, a) for a in (np.eye(3), np.diag([1.0, 0, 0]))),
    ],
)
def test_a_derivative_that_ties_hide_is_not_finite(function, a):
    layer = PLAIN.constant(a)
    assert not np.isfinite(gradient(lambda a: function(a).sum(), a)).all()
    assert not np.isfinite(jvp(function(layer), layer, normal(*a.shape)).predict()).all()


def values_then_vectors(a):
    values = np.sin(la.eigvalsh(a + a.T))
    vectors = la.eigh(a + a.T).eigenvectors
    return np.einsum("j,ij,kj->ik", values, vectors, vectors)


def vectors_then_values(a):
    u, _, vh = la.svd(a)
    return np.einsum("ij,jk,j->ik", u[:, : len(vh)], vh, np.sin(la.svdvals(a)))


def three_calls(a):
    values, u, vh = la.svdvals(a), la.svd(a, full_matrices=False).U, la.svd(a).Vh
    return np.einsum("j,ij,jk->ik", np.sin(values), u, vh)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (values_then_vectors, (3, 3)),
        (vectors_then_values, (3, 3)),
        (vectors_then_values, (4, 3)),
        (three_calls, (3, 3)),
    ],
)
def test_separate_calls_on_one_matrix_count_as_one(function, shape):
    check_gradients(function, normal(*shape))
    for a, is_finite in ((np.eye(*shape), False), (normal(*shape), True)):
        layer = PLAIN.constant(a)
        slope = grad(function(layer).sum(), layer)
        assert np.isfinite(slope.predict()).all() == is_finite
        assert np.isfinite(natively(PLAIN, slope)).all() == is_finite


def test_a_penalty_on_tied_values_leaves_the_derivative_of_their_span():
    def loss(a):
        vectors = la.eigh(a).eigenvectors[:, :2]
        return (vectors @ vectors.T * normal(3, 3)).sum() + np.log(la.eigvalsh(a)).mean()

    a, step = np.diag([1.0, 1, 2]), 1e-6 * normal(3, 3)
    along = (gradient(loss, a) * step).sum()
    assert along == pytest.approx((loss(a + step) - loss(a - step)) / 2, rel=1e-5)


def test_equal_matrices_keep_their_own_derivatives():
    a = PLAIN.constant(normal(3, 3))
    first, second = a + a.T, a + a.T
    total = la.eigvalsh(first).sum() + (la.eigh(second).eigenvectors ** 4).sum()
    assert_close(grad(total, first).predict(), np.eye(3))


def test_a_hessian_that_ties_hide_is_not_finite():
    a = PLAIN.constant(np.eye(2))
    assert not np.isfinite(hessian((la.svdvals(a) ** 3).sum(), a).predict()).all()


def test_derivatives_at_deficient_rank():
    for order in (2, -2, "nuc"):
        assert not gradient(lambda a, order=order: la.norm(a, order), np.zeros((3, 2))).any()
    low = normal(4, 1) @ normal(1, 3)
    assert_close(gradient(lambda a: (la.svdvals(a) ** 2).sum(), low), 2 * low)
    check_gradients(lambda a: la.norm(a, 2), low, order=1)
    check_gradients(lambda x, y: la.pinv(x @ y, 1e-9), normal(4, 2), normal(2, 3))
    check_gradients(lambda x, y: la.lstsq(x @ y, normal(5))[0], normal(5, 2), normal(2, 3))
    with pytest.raises(LinAlgError, match="linearly dependent"):
        gradient(lambda a: la.qr(a).Q.sum(), low)


def test_least_squares_find_the_rank_that_numpy_does_in_float32():
    a, b = normal(20, 3)[:, [0, 1, 2, 0]].astype(np.float32), normal(20).astype(np.float32)
    x, residuals, rank, _ = PLAIN.predict(la.lstsq(PLAIN.constant(a), b))
    assert rank == 3
    assert_close([x, residuals], [la.lstsq(a, b)[0], np.sum((a @ x - b) ** 2)[None]], 1e-5)
    assert_close(la.pinv(PLAIN.constant(a), rtol=None).predict(), la.pinv(a, rtol=None), 1e-5)


@pytest.mark.parametrize("machine", ["numpy", "native"])
@pytest.mark.parametrize("side", [2, 17])
def test_failures_name_their_cause(machine, side):
    hp, b = context(machine=machine, dtype="float64"), np.ones(side)
    singular, unknown = (hp.constant(np.full((side, side), each)) for each in (1.0, np.nan))
    for layer, cause in [
        (la.solve(singular, b), "solve failed: Singular"),
        (linalg.solve_triangular(singular - 1, b), "solve_triangular failed: Singular"),
        (la.cholesky(singular), "not positive definite"),
        (la.svdvals(unknown), "svd failed: .*NaN"),
    ]:
        with pytest.raises(LinAlgError, match=cause):
            layer.predict()
    assert hp.predict([la.det(singular), *la.slogdet(singular)]) == [0, 0, -np.inf]
    found = [la.solve(unknown, b), la.det(unknown), linalg.expm(unknown)]
    assert all(np.isnan(each).all() for each in hp.predict(found))


@pytest.mark.parametrize("side", [2, 17])
def test_what_only_float64_can_factorise_still_works_in_float32(side):
    corners = np.arange(3, 15, dtype=np.float32)
    corners = corners[corners.astype(float) * (1 / corners) > 1]
    a = np.tile(np.eye(side, dtype=np.float32), (len(corners), 1, 1))
    a[:, 0, 0], a[:, 1, 1], a[:, 0, 1], a[:, 1, 0] = corners, 1 / corners, 1, 1
    layer = context(machine="native").constant(a)
    factor = la.cholesky(layer).predict()
    assert_close(factor @ factor.mT, a, 1e-6)
    assert np.isfinite(la.inv(layer).predict()).all()


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (0, 17, 17), (3, 0), (0, 3)])
def test_empty_matrices(shape):
    def functions(a):
        found = [*la.svd(a), *la.qr(a, "complete"), la.pinv(a), la.matrix_norm(a, ord="nuc")]
        if shape[-1] == shape[-2]:
            found += [la.solve(a, a), la.inv(a), la.det(a), *la.slogdet(a), la.cholesky(a)]
            found += [*la.eigh(a), linalg.expm(a), linalg.solve_triangular(a, a)]
        return found

    a = PLAIN.constant(np.zeros(shape))
    assert_close(PLAIN.predict(functions(a)), functions(np.zeros(shape)))
    assert grad(sum(each.sum() for each in functions(a)), a).predict().shape == shape


def test_sizes_that_vary():
    def build(hp):
        w = hp.NDArrayWeight(regular(side=2))

        def run(rng, rows, length):
            x, stack = rng.normal(size=(length, 2)) @ w, regular(rows, side=2) @ w
            terms = la.cholesky(x @ x.T + np.eye(length)), la.slogdet(stack)[1], polar(x)
            return sum(each.mean() for each in terms).train()

        return run

    assert_shared(build, [(3, 7), (5, 9), (4, 6)])


def test_mistakes_are_named():
    a = PLAIN.constant(np.eye(2))
    for mistake, error, words in [
        (lambda: la.svd(a[0]), ShapeError, "needs matrices"),
        (lambda: linalg.expm(a[:1]), ShapeError, "square"),
        (lambda: linalg.cho_solve((a, True), np.ones(3)), ShapeError, "right side"),
        (lambda: la.solve(a, 1.0), ShapeError, "right side"),
        (lambda: la.inv(a.astype(np.float16)), DTypeError, "float16"),
        (lambda: la.qr(a, "raw"), DLPluginsError, "raw"),
        (lambda: la.matrix_power(a, 0.5), DLPluginsError, "exponent"),
        (lambda: np.cross(a, a), ShapeError, "vectors of 3"),
        (lambda: scipy.linalg.cho_factor(a), DLPluginsError, "dlplugins.linalg"),
        (
            lambda: symbolic(scipy.linalg.expm).compile()(np.eye(2)),
            DLPluginsError,
            "dlplugins.linalg",
        ),
    ]:
        with pytest.raises(error, match=words):
            mistake()


def test_importing_the_package_does_not_import_scipy():
    code = "import sys, dlplugins; assert 'scipy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
