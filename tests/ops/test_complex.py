"""Complex values against NumPy, finite differences and PyTorch, on both machines."""

import numpy as np
import pytest

from dlplugins import (
    DTypeError,
    cond,
    grad,
    jacobian,
    jvp,
    nn,
    operation,
    recompute,
    scan,
    symbolic,
    vjp,
    vmap,
    while_loop,
)
from dlplugins.backends.cpu.plan import Plan
from dlplugins.graph.program import flatten
from dlplugins.testing import check_gradients
from tests.helpers import context, natively

UNARY = """abs angle conj real imag negative reciprocal square sign exp exp2 expm1 log log2 log10
log1p sqrt sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh sinc sum mean
var std prod cumsum cumprod diff transpose ravel flip tril trace diagonal average nan_to_num"""
MASK = np.arange(6).reshape(2, 3) % 2 == 0


def assigned(z, key, values, add=False):
    if not isinstance(z, np.ndarray):
        return z.at[key].add(values) if add else z.at[key].set(values)
    z = z.copy()
    z[key] = z[key] + values if add else values
    return z


# Each takes two complex arrays and a real one, all of shape (2, 3).
GROUPS = {
    "unary": lambda z, w, x: [getattr(np, name)(z) for name in UNARY.split()],
    "arithmetic": lambda z, w, x: [
        *(z + w, z - w, z * w, z / w, z**w, z + x, x - z, x * z, x / z, z / x, z**x, x**z),
        *(1j * x, x + 2j, 2 / z, z / 2j, 2**z, z**2, z**-3, z**0, z**0.5, z ** (1 + 1j)),
        *(z * w[0], np.where(MASK, z, x), np.where(MASK, 1j, w), x.astype(z.dtype), x.imag),
        *(z.conj(), z.conjugate().real, np.angle(z, deg=True), np.exp(1j * x)),
    ],
    "products": lambda z, w, x: [
        *(z @ w.T, x @ z.T, z[0] @ x.T, np.einsum("ij,kj,ki->j", z, w, z[:, :2])),
        *(np.vdot(z, w), np.vdot(x, w), np.vecdot(z, w), np.dot(z, w[0]), np.kron(z, w)),
        *(np.linalg.norm(z), np.linalg.norm(z, axis=1, keepdims=True), np.linalg.norm(z, 1)),
        *(np.convolve(z[0], w[1]), np.correlate(z[0, :2], w[1], "same"), np.nansum(z)),
        *(np.linalg.norm(z[0], 3), np.var(z, 1, ddof=1), np.average(z, 0, x * x)),
    ],
    "arranging": lambda z, w, x: [
        *(z[::-1, 1:], z[[1, 1, 0], [0, 0, 2]], z.reshape(3, 2), np.broadcast_to(z, (2, 2, 3))),
        *(np.concatenate([z, x, w], 1), np.stack([z, w]), np.roll(z, 1), np.tile(z, 2)),
        *(np.pad(z, 1), np.pad(z, 1, "reflect"), np.pad(z, 1, constant_values=1j), np.diag(z[0])),
        *(assigned(z, np.s_[:, :2], w[:, 1:]), assigned(np.zeros_like(z), np.s_[:1, ::2], 1j)),
        *(assigned(z, 1, x[0]), assigned(z, [1, 0], w, add=True), np.full_like(x, 1j, z.dtype)),
    ],
}
each_group = pytest.mark.parametrize("function", GROUPS.values(), ids=GROUPS)


def operands(dtype=np.complex128):
    z, w = np.random.default_rng(0).normal(size=(2, 2, 3, 2)).view(complex)[..., 0].astype(dtype)
    return z, w, (z * w).real


def on_both_machines(hp, layers):
    hp.machine = "numpy"
    return hp.predict(layers), natively(hp, layers)


def assert_alike(found, expected, tolerance):
    for at, (one, other) in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_allclose(one, other, tolerance, tolerance, err_msg=at, strict=True)


@each_group
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_values_are_numpys(function, dtype):
    hp, arrays = context(), operands(dtype)
    layers = function(*map(hp.NDArrayWeight, arrays))
    assert not Plan(flatten(layers).program).callbacks
    for found in on_both_machines(hp, layers):
        assert_alike(found, function(*arrays), 40 * np.finfo(dtype).eps)


@each_group
def test_derivatives_match_finite_differences_to_second_order(function):
    check_gradients(function, *operands())


@each_group
def test_vmap_is_a_loop(function):
    hp, (z, w, x) = context(machine="numpy"), operands()
    found = vmap(function, (0, None, 0))(*map(hp.constant, ([z, w], w, [x, -x])))
    rows = zip(function(z, w, x), function(w, w, -x), strict=True)
    assert_alike(hp.predict(found), list(map(np.stack, rows)), 1e-13)


def test_smooth_functions_have_derivatives_on_the_axes():
    names = [
        "sqrt",
        "log",
        "log1p",
        "reciprocal",
        "tanh",
        "arcsin",
        "arccos",
        "arctan",
        "arcsinh",
        "arctanh",
    ]
    points = np.array([0.5, 0.5j, -0.5j, 0.1, 0.25 + 0.25j])
    check_gradients(lambda z: [getattr(np, name)(z) for name in names], points)


def test_branch_cuts_extremes_and_tests_are_numpys():
    cuts = [complex(x, y) for x in (-2, 2) for y in (0.0, -0.0)]
    cuts = np.array([*cuts, *(complex(z.imag, z.real) for z in cuts), 1e-9 + 1e-9j])
    far = np.array([1e200 + 1e200j, 1e-200 - 1e-200j, 900 + 1j])
    odd = np.array([0, 1j, 2.5, complex(np.inf, 0), complex(1, np.nan)])

    def function(cuts, far, odd):
        names = [
            "sqrt",
            "log",
            "angle",
            "arcsin",
            "arccos",
            "arctan",
            "arcsinh",
            "arccosh",
            "arctanh",
        ]
        tests = np.isfinite, np.isnan, np.isinf, np.isreal, np.iscomplex, np.any, np.round
        return [
            *(getattr(np, name)(cuts) for name in names),
            *(abs(far) / far.real, far / far.conj(), np.sqrt(far), np.tanh(far), odd[:1] ** odd[2]),
            *(odd == 1j, odd != odd, odd.astype(bool), np.isclose(odd, 1j), np.sign(odd[:3])),
            *(test(odd) for test in tests),
        ]

    hp = context()
    for found in on_both_machines(hp, function(*map(hp.constant, (cuts, far, odd)))):
        assert_alike(found, function(cuts, far, odd), 1e-14)


def test_gradients_at_zero_are_finite():
    hp = context()
    z = hp.NDArrayWeight(np.zeros(2, complex))
    loss = np.sum(abs(z) + np.angle(z) + (z**2).real) + np.linalg.norm(z) + np.std(z)
    for found in on_both_machines(hp, grad(loss, z)):
        assert found.tolist() == [0, 0]


def test_gradients_are_those_of_torch():
    torch = pytest.importorskip("torch")

    def loss_of(xp, z, w, x):
        spectrum = xp.fft.rfft(x)[:, :1] * xp.exp(z) / (w + 3) + xp.sqrt(w).conj()
        mixed = xp.fft.irfft(xp.tanh(spectrum) @ w.T, 5)
        return (mixed**2).sum() + (abs(z) * xp.angle(w)).sum() + xp.log(z**w).imag.mean()

    tensors = [torch.tensor(each, requires_grad=True) for each in operands()]
    loss_of(torch, *tensors).backward()
    hp = context()
    weights = list(map(hp.NDArrayWeight, operands()))
    for found in on_both_machines(hp, grad(loss_of(np, *weights), weights)):
        assert_alike(found, [each.grad.resolve_conj().numpy() for each in tensors], 1e-12)
    assert hp.constant(tensors[0].conj()).predict().tolist() == operands()[0].conj().tolist()


def test_a_gradient_can_be_taken_by_a_complex_layer():
    x = context().NDArrayWeight([3.0, 4.0])
    z = x[0] + 1j * x[1]
    assert grad(abs(z) ** 2, z).predict() == pytest.approx(6 + 8j)
    assert jvp(z * z, z, 1j).predict() == pytest.approx(2j * (3 + 4j))
    assert vjp(z * z, z, 1j).predict() == pytest.approx(2j * (3 - 4j))


@pytest.mark.parametrize("machine", ["numpy", "native"])
def test_python_numbers_in_a_compiled_function_take_the_precision_that_they_meet(machine):
    def function(x, z, t):
        return [x * (z * t - 1), x * (1j * t) ** 2, x * z.real, np.sqrt(z), x + np.exp(z) / z]

    one, x = context(machine=machine).FloatWeight(1), np.ones(2, np.float32)
    compiled = symbolic(lambda x, z, t: function(x * one, z, t)).compile()
    assert_alike(compiled(x, 1 + 2j, 3), function(x, 1 + 2j, 3), 1e-6)


def test_a_jacobian_has_both_parts_of_its_complex_side():
    hp = context(dtype=np.float64)
    x, z = hp.NDArrayWeight([1.0, 2.0]), hp.weight(2, lambda *_: np.array([1j, 3]))
    for mode in ("forward", "reverse"):
        assert jacobian(x * z, x, mode=mode).predict().tolist() == [[1j, 0], [0, 3]]
        assert jacobian((x * z).imag, z, mode=mode).predict().tolist() == [[1j, 0], [0, 2j]]
    with pytest.raises(DTypeError, match="Jacobian"):
        jacobian(x * z, z)


def test_loops_branches_and_users_operations_hand_them_on():
    @operation(opaque=True)
    def turned(z):
        return z * 1j

    turned.backward(lambda delta, out, z: delta * -1j)
    squared = operation(lambda z: z * z)

    def smooth(z, w, x):
        last, stacked = scan(lambda h, row: (h * row + w[0], h.conj()), w[1], z)
        sides = [cond(t, lambda: last * 1j, lambda: x[0]) for t in (x[0, 0] > 0, x[0, 0] < 0)]
        halved = while_loop(lambda h: abs(h) > 0.1, lambda h: h / 2j, z[0, 0], max_steps=9)
        return [stacked, halved, *sides, squared(z), recompute(np.exp)(w)]

    check_gradients(smooth, *operands())
    hp = context()
    weights = list(map(hp.NDArrayWeight, operands()))
    layers = [*smooth(*weights), turned(weights[0])]
    loss = sum(np.sum((layer * layer).imag) for layer in layers)
    assert_alike(*on_both_machines(hp, layers + grad(loss, weights)), 1e-12)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda z: z < 1, "less"),
        (lambda z: np.maximum(z, 0), "maximum"),
        (np.max, "max"),
        (np.floor, "floor"),
        (np.sort, "sort"),
        (lambda z: z.astype(float), "float64"),
        (lambda z: z.real.at[0].set(z[0]), "float64"),
        (lambda z: z.real[z[0, 0]], "complex"),
        (lambda z: np.linalg.norm(z, 2), "norm"),
        (lambda z: np.linalg.inv(z[:, :2]), "complex"),
        (np.fft.rfft, "rfft"),
        (nn.relu, "complex"),
        (lambda z: nn.relu(z.data), "complex"),
        (lambda z: nn.mse_loss(z.real, z.data), "complex"),
        (lambda z: nn.mse_loss(z, z.data.real), "complex"),
        (lambda z: nn.l1_loss(z, z.data), "complex"),
        (lambda z: nn.cross_entropy(z.real, np.array([0j, 1])), "complex"),
        (lambda z: z.hp.Dense(3, 2)(z), "complex"),
        (lambda z: z.hp.DoubleWeight(1j), "complex"),
        (lambda z: z.hp.DoubleLayer(z[0, 0]), "complex"),
        (lambda z: setattr(z.hp.NDArrayWeight([1.0]), "data", [1j]), "complex"),
        (lambda z: z.sum().train(), "loss must be real"),
        (lambda z: grad(z.sum(), z), "real scalar"),
    ],
)
def test_what_makes_no_sense_is_refused(function, name):
    with pytest.raises(DTypeError, match=name):
        function(context().NDArrayWeight(operands()[0]))
