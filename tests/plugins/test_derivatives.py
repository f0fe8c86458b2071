import numpy as np
import pytest

from dlplugins import (
    DerivativeError,
    LinAlgError,
    ShapeError,
    cond,
    grad,
    hessian,
    jacobian,
    jvp,
    nn,
    scan,
    stop_gradient,
    substitute,
    symbolic,
    vjp,
)
from dlplugins.graph.differentiation import Sweep
from dlplugins.testing import GradientMismatchError, check_gradients


def test_both_modes_to_any_order(hp):
    x = hp.DoubleWeight(2.0)
    assert grad(x**3, x).predict() == grad(grad(x**3, x), x).predict() == 12
    assert jvp(x**3, x, 1.0).predict() == jvp(grad(x**3, x), x, 1.0).predict() == 12
    assert grad(jvp(jvp(x**3, x, 1.0), x, 1.0), x).predict() == 6


def test_forward_mode_makes_no_reverse_pass(hp, monkeypatch):
    w = hp.NDArrayWeight(np.eye(2))
    out = scan(lambda c, v: (np.tanh(c @ w + v), None), np.ones(2), np.ones((3, 2)))[0].mean()
    expected = grad(out, w).sum().predict()
    monkeypatch.delattr(Sweep, "backward")
    assert jvp(out, w, 1.0).predict() == pytest.approx(expected)


def test_the_result_has_the_structure_of_wrt(hp):
    dense, scale = hp.Dense(2, 1), hp.DoubleWeight(3.0)
    found = hp.predict(grad(dense([[1, 2]]).sum() * scale, {"model": dense, "rest": (scale,)}))
    assert found["model"]["weight"].tolist() == [[3], [6]]
    assert found["model"]["bias"].tolist() == [3]
    assert found["rest"] == (pytest.approx(dense([1, 2]).predict()[0]),)


def test_a_derivative_by_a_layer_does_not_cut_the_one_by_its_weight(hp):
    x = hp.DoubleWeight(3.0)
    h = x * x
    assert hp.predict(grad(h * h + x, [x, h])) == [109, 18]
    assert grad(grad(h * h, x), h).predict() == 12


def test_a_derivative_by_a_layer_that_a_stable_form_skips(hp):
    s = nn.sigmoid(hp.DoubleWeight(0.0))
    assert grad(np.log(s) + s, s).predict() == 3
    assert substitute(np.log(1 - s) + s, {s: 0.0}).predict() == 0


def test_stabilising_hides_no_layer_from_a_derivative(hp):
    inner = np.exp(hp.DoubleWeight(0.0))
    first = np.log(1 + inner)
    outer = np.exp(first)
    second = np.log(1 + outer)
    assert hp.predict(grad(first + inner, [inner, first])) == [1.5, 1]
    assert hp.predict(grad(second + outer, [inner, outer])) == pytest.approx([4 / 3, 4 / 3])
    branch = cond(inner > 0, lambda: np.log(1 + inner), lambda: 0.0)
    assert grad(branch + inner, inner).predict() == 1.5
    assert substitute(first, {inner: 0.0}).predict() == 0


def test_tangents_are_matched_by_key(hp):
    x, y = hp.NDArrayWeight([1.0, 2.0]), hp.DoubleWeight(3.0)
    assert jvp(x * y, {"x": x, "y": y}, {"y": 1, "x": [0, 1]}).predict().tolist() == [1, 5]
    assert jvp(x * y, [x], ([0, 1],)).predict().tolist() == [0, 3]


def test_an_unused_layer_raises_but_a_vanished_derivative_is_zero(hp):
    x, y = hp.DoubleWeight(2.0), hp.NDArrayWeight([1.0, 2.0], name="spare")
    with pytest.raises(DerivativeError, match=r"`spare`.*allow_unused"):
        grad(x * x, y)
    assert grad(x * x, y, allow_unused=True).predict().tolist() == [0, 0]
    assert grad(grad(2 * x + y.sum(), x), y).predict().tolist() == [0, 0]
    assert grad(stop_gradient(x) * 2, x).predict() == 0


def test_bad_arguments_are_named(hp):
    x = hp.NDArrayWeight([1.0, 2.0])
    with pytest.raises(ShapeError, match="scalar"):
        grad(x * x, x)
    with pytest.raises(DerivativeError, match=r"hp\.constant"):
        grad(x.sum(), np.ones(2))
    with pytest.raises(ShapeError, match=r"\(2,\), not \(3,\)"):
        vjp(x * x, x, np.ones(3))
    with pytest.raises(TypeError, match="floating-point"):
        grad((x > 0).sum(), x)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_jacobians(hp, mode):
    a, x = hp.NDArrayWeight(np.arange(6.0).reshape(2, 3)), hp.NDArrayWeight([1.0, 2.0, 3.0])
    by_a, by_x = hp.predict(jacobian(a @ x, (a, x), mode=mode))
    np.testing.assert_array_equal(by_x, a.data)
    np.testing.assert_array_equal(by_a, np.einsum("ij,k->ijk", np.eye(2), x.data))


def test_hessians(hp):
    x, y = hp.NDArrayWeight([2.0, 0.0, 5.0]), hp.DoubleWeight(3.0)
    assert hessian(x.prod(), x).predict().tolist() == [[0, 5, 0], [5, 0, 2], [0, 2, 0]]
    blocks = hp.predict(hessian(x.sum() * y**2, [x, y]))
    assert (blocks[0][1].tolist(), blocks[1][1]) == ([6, 6, 6], 14)


def test_a_gradient_can_be_trained(hp):
    x = hp.DoubleWeight(1.0)
    assert (grad(x**3, x).train(), x.data) == (3, -0.5)


def test_substitute_looks_a_step_ahead(hp):
    w = hp.DoubleWeight(2.0)
    loss = w * w
    ahead = substitute(loss, {w: w - 0.25 * grad(loss, w)})
    assert hp.predict([ahead, grad(ahead, w), loss]) == [1, 1, 4]
    with pytest.raises(ShapeError):
        substitute(loss, {w: np.ones(2)})


def test_a_derivative_by_a_compiled_functions_argument():
    assert symbolic(lambda x: grad(np.sin(x) * x**2, x)).compile()(0.5) == pytest.approx(
        np.cos(0.5) / 4 + np.sin(0.5)
    )


def test_a_singular_matrix_is_named_and_changes_nothing(hp):
    w = hp.NDArrayWeight(np.zeros((2, 2)))
    with pytest.raises(LinAlgError, match="inv failed: Singular"):
        np.linalg.inv(w).train()
    assert hp.step == 0


def test_the_checker_catches_a_cut_gradient_at_either_order():
    with pytest.raises(GradientMismatchError, match="In reverse mode it"):
        check_gradients(lambda x: x * stop_gradient(x), [1.0, 2.0])

    def right_to_first_order(x):
        held = stop_gradient(x)
        return held**2 + 2 * held * (x - held)

    check_gradients(right_to_first_order, [1.0, 2.0], order=1)
    with pytest.raises(GradientMismatchError, match="over"):
        check_gradients(right_to_first_order, [1.0, 2.0])
