"""`vmap` with trees, models, randomness, control flow, custom derivatives and training."""

import copy

import numpy as np
import pytest

from dlplugins import (
    ArgumentError,
    DerivativeError,
    GradientAccumulation,
    ShapeError,
    TracingError,
    UnsupportedError,
    add_update,
    cond,
    create_shared_variable,
    get_traces,
    grad,
    jacobian,
    jvp,
    nn,
    operation,
    recompute,
    scan,
    substitute,
    symbolic,
    trace,
    vmap,
    while_loop,
)
from dlplugins.transforms import derivatives
from plugins_contrib import Adam, LearningRate
from tests.cuda.test_ptx import plan_of_step, ptx_of
from tests.helpers import assert_close, batch, classifier, context

RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(4, 3)), RNG.normal(size=(3, 4))


def test_axes_and_trees(hp):
    def f(pair, scale, *, shift):
        return {"dot": pair["a"] @ pair["b"] * scale + shift, "both": (pair["a"], scale * 2)}

    mapped = vmap(f, ({"a": 0, "b": -1}, None), {"dot": 0, "both": (1, None)})
    found = hp.predict(mapped({"a": hp.constant(A), "b": B}, hp.constant(3.0), shift=1))
    np.testing.assert_allclose(found["dot"], np.diag(A @ B) * 3 + 1)
    np.testing.assert_array_equal(found["both"][0], A.T)
    assert found["both"][1] == 6


def test_plain_arrays_give_arrays_and_nest():
    outer = vmap(vmap(np.dot, (None, 1)), (0, None))(A, B)
    np.testing.assert_allclose(outer, A @ B)
    assert vmap(lambda x: 1.5)([1, 2]).tolist() == [1.5, 1.5]
    assert vmap(np.sum)(np.zeros((0, 3))).shape == (0,)


def convolutional(hp):
    parts = (
        hp.Conv2d(2, 4, 3, padding=1),
        nn.relu,
        lambda x: nn.max_pool2d(x, 2),
        hp.Conv2d(4, 4, 2, 2, groups=2),
    )
    return nn.Sequential(*parts, hp.GroupNorm(2, 4), lambda x: x.reshape(1, -1), hp.Dense(16, 3))


def sequential(hp):
    lstm = hp.LSTM(8, 5)
    parts = hp.Embedding(9, 8), recompute(hp.TransformerBlock(8, 2, causal=True))
    return nn.Sequential(*parts, lambda x: lstm(x)[0][:, -1], hp.Dense(5, 3))


@pytest.mark.parametrize(
    ("make", "x"),
    [(convolutional, RNG.normal(size=(3, 2, 8, 8))), (sequential, RNG.integers(9, size=(3, 4)))],
)
def test_per_example_gradients(machine, make, x):
    hp, y = context(machine=machine, dtype=np.float64), np.array([2, 0, 1])
    model = make(hp)

    def one(x, y):
        return grad(nn.cross_entropy(model(x[None]), y[None]), model)

    found = hp.predict(vmap(one)(x, y))
    hp.machine = "numpy"
    for at in range(len(x)):
        assert_close(
            {path: each[at] for path, each in found.items()}, hp.predict(one(x[at], y[at])), 1e-9
        )


def test_stacked_weights_train_as_their_members_do(machine):
    hp, (x, y) = context(Adam, learning_rate=0.1, machine=machine), batch()
    members = [classifier(hp) for _ in range(4)]
    loss, own = nn.cross_entropy(members[0](x), y), members[0].weights()
    stacked = {
        w: hp.NDArrayWeight([m.weights()[path].data for m in members]) for path, w in own.items()
    }
    for _ in range(3):
        losses = vmap(lambda weights: substitute(loss, weights))(stacked).train()
    for _ in range(3):
        expected = [nn.cross_entropy(member(x), y).train() for member in members]
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    np.testing.assert_allclose(
        stacked[own["0.weight"]].data[2], members[2][0].weight.data, atol=1e-5
    )


def test_each_row_draws_its_own_numbers_as_a_scan_does(hp):
    def noisy(x):
        _, inner = scan(lambda _, __: (None, hp.random.uniform((50,))), None, length=2)
        return x + hp.random.normal((50,)), nn.dropout(x + np.ones(50), 0.5), inner

    rows = hp.constant(np.zeros(4))
    found = hp.predict(vmap(noisy)(rows), training=True)
    assert all(len(np.unique(each.reshape(-1, 50), axis=0)) == each.size // 50 for each in found)
    hp.seed = 0
    mapped = vmap(lambda x: hp.random.uniform((5,)))(rows).predict()
    hp.seed = 0
    looped = scan(lambda _, x: (None, hp.random.uniform((5,))), None, rows)[1].predict()
    np.testing.assert_array_equal(mapped, looped)


def test_a_draw_from_outside_is_shared(hp):
    noise = hp.random.normal(())
    assert len(set(vmap(lambda x: x + noise)(np.zeros(3)).predict())) == 1


def test_a_side_that_a_row_does_not_take_cannot_fail_or_spoil_its_gradient(hp):
    x, table = hp.NDArrayWeight([4.0, -1.0, 0.0]), hp.NDArrayWeight([1.0, 2.0])
    at = np.array([1, 99, -99])
    out = vmap(lambda x, at: cond(x > 0, lambda: np.sqrt(x) * table[at], lambda: -x))(x, at)
    values, of_x, of_table = hp.predict([out, *grad(out.sum(), [x, table])])
    assert (values.tolist(), of_x.tolist(), of_table.tolist()) == ([4, 1, 0], [0.5, -1, -1], [0, 2])
    x.data = [-1.0, -2.0, -3.0]
    assert out.predict().tolist() == [1, 2, 3]


def test_a_custom_derivative_sees_one_row(hp):
    @operation
    def clipped(x, scale):
        return x * scale

    @clipped.backward
    def _(delta, out, x, scale):
        return delta / np.linalg.norm(delta), delta[0]

    x, scale = hp.NDArrayWeight(A), hp.DoubleWeight(2.0)
    out = vmap(vmap(lambda x: clipped(x, scale)))(x.reshape(2, 2, 3)).reshape(4, 3)
    of_x, of_scale = hp.predict(grad((out * B.T).sum(), [x, scale]))
    np.testing.assert_allclose(of_x, B.T / np.linalg.norm(B.T, axis=1, keepdims=True))
    assert of_scale == pytest.approx(B[0].sum())


def test_an_opaque_operation_is_called_for_the_rows_that_reach_it(hp):
    seen = []

    @operation(opaque=True)
    def noted(x):
        seen.append(float(x))
        return x * x

    noted.backward(lambda delta, out, x: 2 * x * delta)
    x = hp.NDArrayWeight([1.0, -2.0, 3.0])
    out = vmap(lambda x: cond(x > 0, noted, np.negative, x))(x)
    assert (out.predict().tolist(), seen) == ([1, 2, 9], [1, 3])
    assert grad(out.sum(), x).predict().tolist() == [2, -1, 6]


def test_a_trace_fires_for_each_row():
    get_traces(clear=True)
    symbolic(lambda x: vmap(lambda row: trace(row.sum(), "sum"))(x)).compile()(np.eye(2) * [1, 5])
    assert get_traces(clear=True)["sum"] == [1, 5]


def test_a_mapped_model_is_a_part_like_any_other(hp):
    model = nn.Sequential(vmap(hp.Dense(3, 2)))
    twin = copy.deepcopy(model)
    assert list(model.weights()) == ["0.weight", "0.bias"]
    before = model(A).predict()
    twin(A).train()
    np.testing.assert_array_equal(model(A).predict(), before)
    assert not np.allclose(twin(A).predict(), before)


def test_batches_of_any_size_share_their_code():
    hp = context(LearningRate, learning_rate=0.1, machine="native")
    twin = context(LearningRate, learning_rate=0.1, machine="numpy")
    model, reference = classifier(hp), classifier(twin)
    for rows in range(20, 28):
        x, y = batch(rows, rows)
        loss = vmap(lambda x, y: nn.cross_entropy(model(x[None]), y[None]))(x, y).mean()
        assert loss.train() == pytest.approx(nn.cross_entropy(reference(x), y).train(), rel=1e-5)
    assert hp.executor.compilations == 2


def test_accumulating_mapped_losses_equals_the_large_batch(machine):
    def trained(pieces, *plugins, **settings):
        hp = context(LearningRate, *plugins, learning_rate=0.5, machine=machine, **settings)
        model, (x, y) = classifier(hp), batch(rows=9)
        for rows in pieces:
            vmap(lambda x, y: nn.cross_entropy(model(x[None]), y[None]))(
                x[rows], y[rows]
            ).mean().train()
        return {path: weight.data for path, weight in model.weights().items()}

    pieces = [slice(2), slice(2, 9)]
    assert_close(trained(pieces, GradientAccumulation, accumulation_steps=2), trained([slice(9)]))


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("at_once", [1, 60, 10_000])
def test_a_jacobian_in_batches_of_any_size(hp, monkeypatch, mode, at_once):
    monkeypatch.setattr(derivatives, "_MOST_AT_ONCE", at_once)
    x = hp.NDArrayWeight(A)
    found = jacobian(np.sin(x).sum(0) @ B, x, mode=mode).predict()
    np.testing.assert_allclose(found, np.einsum("ij,jk->kij", np.cos(A), B))


def test_branches_and_loops_take_no_rows(hp):
    w = hp.DoubleWeight(2.0)

    def row(x):
        grown = while_loop(lambda c: c[0] < 9, lambda c: c * w, x, max_steps=5)
        return cond(x[0] > 0, np.sin, np.cos, grown)

    out = vmap(row)(A[:0])
    assert (out.predict().shape, grad(out.sum(), w).predict()) == ((0, 3), 0)


def test_fit_takes_a_loss_that_a_loop_gives():
    def loss(out, y):
        return scan(lambda total, k: (total + np.mean((k * out - y) ** 2), None), 0.0, A[0])[0]

    hp = context(LearningRate, learning_rate=0.1)
    for each in (loss, lambda out, y: 2 * loss(out, y)):
        hp.Trainer(hp.Dense(3, 3), each).fit([(A, A)], 1, progress=False)


def test_ptx_builds():
    hp = context(Adam, machine="numpy")
    w = hp.NDArrayWeight(A)
    assert ptx_of(plan_of_step(vmap(lambda x: cond(x[0] > 0, nn.softmax, np.sin, x))(w).sum()))


def test_mistakes_are_named():
    hp, total = context(), create_shared_variable(0.0)
    w, norm = hp.NDArrayWeight(A), hp.BatchNorm(3)
    cases = [
        (lambda: vmap(np.add)(A, B), ShapeError, "4 and 3"),
        (lambda: vmap(np.add)(A, 1.0), ShapeError, "no axis"),
        (lambda: vmap(np.sin, None)(A), ShapeError, "none"),
        (lambda: vmap(np.sin, 2)(A), ShapeError, "Axis 2"),
        (lambda: vmap(np.add, (0,))(A, A), ArgumentError, "in_axes"),
        (lambda: vmap(np.sin, out_axes=None)(A), ShapeError, "differs"),
        (lambda: vmap(lambda x: norm(x))(A.reshape(2, 2, 3)), UnsupportedError, "vmap"),
        (lambda: vmap(lambda x: grad((x * w).sum(), w))(w * 2), DerivativeError, "vmap"),
        (lambda: vmap(lambda x: jvp(x * w, w, 1.0))(w), DerivativeError, "vmap"),
        (lambda: vmap(lambda x: x * np.random.rand())(A), TracingError, "random"),
        (
            lambda: symbolic(vmap(lambda x: add_update(total, x.sum()))).compile()(A),
            TracingError,
            "at once",
        ),
    ]
    for call, error, text in cases:
        with pytest.raises(error, match=text):
            call()
