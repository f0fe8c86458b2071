import numpy as np
import pandas as pd
import pytest

from dlplugins import (
    ArgumentError,
    DLPluginsWarning,
    DTypeError,
    ShapeError,
    UnsupportedError,
    explain,
    stop_gradient,
)
from plugins_contrib import Adam, LearningRate, Momentum
from tests.helpers import compilations, context


def test_train_returns_the_value_before_each_update(hp):
    w = hp.NDArrayWeight(np.array([1.0, -2.0]))
    loss = np.sum(w * w)
    assert isinstance(loss, hp.DoubleLayer)
    assert (loss.train(), loss.train()) == (5, 1.25)
    assert w.data.tolist() == [0.25, -0.5]


def test_scalar_weights_have_their_precision(hp):
    single, double = hp.FloatWeight(3.0), hp.DoubleWeight(3.0)
    assert isinstance(single * 2, hp.FloatLayer)
    assert (single * double).train() == 9
    assert (single.data.dtype, double.data.dtype) == (np.float32, np.float64)
    assert (single.data, double.data) == (2.25, 2.25)


@pytest.mark.parametrize(
    "build",
    [
        np.tanh,
        lambda a: np.concatenate([a, np.ones((1, 3))]),
        lambda a: a.sum(0),
        lambda a: a[[1, 0], 1:],
        lambda a: np.arange(3) * a - 2,
        lambda a: a @ a.T > 6,
    ],
)
def test_numpy_builds_layers_with_its_own_values_and_dtypes(hp, build):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    layer, expected = build(hp.NDArrayWeight(array)), build(array)
    assert (layer.shape, layer.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(layer.predict(), expected, rtol=1e-6, strict=True)


def test_a_mistake_raises_where_it_is_made(hp):
    w = hp.NDArrayWeight(np.ones(2))
    with pytest.raises(ShapeError, match=r"\(2,\).*\(3,\)"):
        w + np.ones(3)
    with pytest.raises(DTypeError, match="text"):
        w + np.array(["a", "b"])


@pytest.mark.parametrize(
    ("cut", "advice"),
    [
        (np.asarray, r"\.predict\(\)"),
        (float, r"\.predict\(\)"),
        (np.unwrap, r"\.predict\(\)"),
        (lambda a: np.array([a, a]), r"np\.stack"),
        (lambda a: np.ones(2).dot(a), "`@`"),
        (lambda a: np.ones(3)[a.astype(int)], r"hp\.constant\(table\)\[layer\]"),
        (lambda a: a.__isub__(1), r"weight\.data = "),
    ],
)
def test_nothing_cuts_a_gradient_silently(cut, advice):
    with pytest.raises(UnsupportedError, match=advice):
        cut(context().NDArrayWeight([1.0, 2.0]))


def test_stop_gradient_and_constant_are_untrained(hp):
    w = hp.NDArrayWeight([2.0])
    assert (stop_gradient(w) * hp.constant([3.0]) * w).train() == [12]
    assert w.data == [0.5]


def test_train_seeds_ones(hp):
    w = hp.NDArrayWeight([1.0, 2.0])
    assert w.train().tolist() == [1, 2]
    (w * [4, 8]).train()
    assert w.data.tolist() == [-0.25, -0.25]


def test_a_tied_weight_gets_its_summed_delta_and_one_update(machine):
    w = context(Momentum, learning_rate=0.25, machine=machine).DoubleWeight(3.0)
    (w + w).train()
    assert (w.data, w.momentum_buffer) == (2.5, 2)


def test_only_and_trainable_limit_the_update(hp):
    a, b = hp.DoubleWeight(0.0), hp.DoubleWeight(0.0)
    loss = 4 * (a + b)
    loss.train(only=[a])
    assert (a.data, b.data) == (-1, 0)
    a.trainable = False
    loss.train()
    assert (a.data, b.data) == (-1, -1)
    a.trainable = True
    loss.train()
    assert (a.data, b.data) == (-2, -2)
    with pytest.raises(ArgumentError, match="weights or models"):
        loss.train(only="a")


def test_each_weight_updates_by_its_own_context(hp, machine):
    other = context(Adam, learning_rate=1.0, machine=machine)
    a, b = hp.DoubleWeight(2.0), other.DoubleWeight(8.0)
    (a * b).train()
    assert (a.data, b.data) == pytest.approx((0, 7))
    assert (hp.step, other.step) == (1, 1)


def test_aux_comes_from_the_same_forward_pass(hp):
    w = hp.DoubleWeight(2.0)
    assert (w * w).train(aux={"state": (w + 1, w > 1.5)}) == (4, {"state": (3, True)})


def test_a_growing_graph_warns_once_and_names_aux():
    w = context(LearningRate, learning_rate=0.01).DoubleWeight(0.5)
    state = w
    with pytest.warns(DLPluginsWarning, match="aux") as caught:
        for _ in range(20):
            state = np.tanh(state * w)
            state.train()
    assert len(caught) == 1


def test_the_mode_follows_the_run(hp):
    layer = np.where(hp.training, 10, 1) * hp.DoubleWeight(1.0)
    assert (layer.predict(), layer.predict(training=True), layer.train()) == (1, 10, 10)
    with pytest.raises(UnsupportedError, match=r"`cond`.*predict"):
        bool(layer > 0)


def test_python_branches_on_a_layer_as_it_is_now(hp):
    gate, taken = hp.DoubleWeight(0.3), []
    is_open = gate > 0
    for _ in range(3):
        taken.append("open" if is_open else "shut")
        gate.train()
    assert taken == ["open", "open", "shut"]


def test_a_loop_that_looks_as_it_goes_sees_later_writes():
    w = context().DoubleWeight(1.0)
    total = w
    while total < 200:
        total = total + w
    assert total.predict() == 200
    w.data = 2.0
    assert total.predict() == 400


def test_an_input_changed_after_use_keeps_its_old_value(hp):
    w, c = hp.NDArrayWeight([0.0]), np.array([2.0])
    a = w * c
    c[0] = 5
    (a + w * c).train()
    assert w.data == [-7 * 0.25]


def test_results_and_data_are_snapshots(hp):
    start = np.zeros(2)
    w, kept = hp.NDArrayWeight(start), []
    start[:] = 9
    for _ in range(4):
        kept.append((w.data, w.predict(), w.train()))
    assert np.array(kept)[..., 0].tolist() == [[-0.25 * step] * 3 for step in range(4)]
    w.predict()[:] = 9
    assert w.data.tolist() == [-1, -1]


def test_data_is_read_only_and_assignment_checks_the_shape_and_keeps_the_dtype(hp):
    w = hp.NDArrayWeight(np.zeros(2, np.float32))
    with pytest.raises(ValueError, match="read-only"):
        w.data[0] = 1
    with pytest.raises(ShapeError, match=r"\(2,\), not \(3,\)"):
        w.data = np.ones(3)
    w.data = [1, 2]
    np.testing.assert_array_equal(w.predict(), np.float32([1, 2]), strict=True)


def test_fifty_rates_are_each_applied_with_one_compilation(hp, machine):
    w = hp.DoubleWeight(0.0)
    for rate in range(1, 51):
        hp.learning_rate = rate
        (w * 2).train()
        assert w.data == -rate * (rate + 1)
    assert compilations(hp) == (machine == "native")


def test_explain_names_the_machine_and_takes_no_step(hp, machine):
    w = hp.NDArrayWeight(np.ones(3))
    text = explain(np.sum(w * w))
    assert f"machine: {machine}" in text
    assert ("kernels" in text and "memory" in text) == (machine == "native")
    assert (hp.step, w.data.tolist()) == (0, [1, 1, 1])


def test_auto_turns_native_once_a_step_repeats():
    loss = context(Adam).DoubleWeight(1.0) * 2
    assert "machine: numpy" in explain(loss)
    for _ in range(10):
        loss.train()
    assert "machine: native" in explain(loss)


def test_pandas_on_the_left_of_an_operator_builds_a_layer():
    w = context().NDArrayWeight([1.0, 2.0])
    assert (pd.Series([3.0, 4.0]) * w).predict().tolist() == [3, 8]
    # pandas converts the right side of `@` itself, and gives it no say.
    with pytest.raises(TypeError, match="`@` with an array or a layer"):
        pd.DataFrame([[3.0, 4.0]]) @ w
