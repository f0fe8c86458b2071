"""Dropout and running statistics follow the run."""

import numpy as np
import pytest

from dlplugins import NonFiniteError, UnsupportedError, nn, scan, symbolic
from tests.helpers import context

ONES = np.ones((4, 16), np.float32)
ROWS = np.array([[1.0, 2.0], [3.0, 6.0]], np.float32)
MEAN = ROWS.mean(0)

DROPPED = {
    "a layer": lambda w, model, x: nn.dropout(x + 0 * w),
    "the data": lambda w, model, x: nn.dropout(x),
    "a constant": lambda w, model, x: nn.dropout(ONES),
    "by a model": lambda w, model, x: model(x),
}


@pytest.mark.parametrize("is_compiled", [False, True], ids=["plain", "compiled"])
@pytest.mark.parametrize("drop", DROPPED.values(), ids=DROPPED)
def test_four_steps_have_four_masks_and_predict_has_none(hp, drop, is_compiled):
    w, model = hp.FloatWeight(0.0), hp.Dropout()

    def step(x):
        out = drop(w, model, x)
        return np.sum(out * w).train(aux=out)[1]

    run = symbolic(step).compile() if is_compiled else step
    masks = [run(ONES) for _ in range(4)]
    assert len({mask.tobytes() for mask in masks}) == 4
    assert set(np.unique(masks)) == {0, 2}
    assert (hp.predict(drop(w, model, ONES)) == 1).all()


@pytest.mark.parametrize("training", [False, True])
def test_a_compiled_function_drops_its_argument_only_if_told_to(hp, training):
    model = hp.Dropout()
    function = symbolic(lambda x: (model(x), nn.dropout(x))).compile(training=training)
    outputs = [out.tobytes() for _ in range(2) for out in function(ONES)]
    assert len(set(outputs)) == (4 if training else 1)


def test_the_delta_passes_through_the_same_mask_as_the_value(hp):
    w = hp.NDArrayWeight(np.ones(4000))
    dropped = nn.dropout(w, 0.2).train()
    assert np.mean(dropped == 0) == pytest.approx(0.2, abs=0.03)
    np.testing.assert_allclose(w.data, 1 - 0.25 * dropped)


@pytest.mark.parametrize("p", [0.0, 1.0])
def test_dropout_of_nothing_or_everything(hp, p):
    assert (nn.dropout(hp.NDArrayWeight(ONES), p).train() == 1 - p).all()


def test_the_machines_draw_the_same_masks():
    numpy, native = (
        context(machine=name).Dropout()(ONES).predict(training=True) for name in ("numpy", "native")
    )
    assert (numpy == native).all()
    assert not numpy.all()


def test_a_model_can_be_held_in_either_mode(hp):
    model, w = nn.Sequential(hp.Dropout(), nn.dropout), hp.FloatWeight(0.0)
    model.training = False
    assert (model(ONES + 0 * w).train() == 1).all()
    model.training = True
    assert set(np.unique(model(ONES).predict())) == {0, 4}
    model.training = None
    assert (model(ONES).predict() == 1).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda hp, x: hp.GRU(16, 4, num_layers=2, dropout=0.5)(x)[0],
        lambda hp, x: hp.MultiHeadAttention(16, 2, dropout=0.5)(x),
    ],
    ids=["GRU", "MultiHeadAttention"],
)
def test_larger_models_drop_only_in_training(make):
    layer = make(context(machine="numpy"), ONES[None])
    assert (layer.predict() == layer.predict()).all()
    assert (layer.predict(training=True) != layer.predict()).any()


@pytest.mark.parametrize("is_compiled", [False, True], ids=["plain", "compiled"])
def test_statistics_move_in_train_alone(hp, is_compiled):
    norm = hp.BatchNorm(2, eps=0)
    np.testing.assert_allclose(norm(ROWS).predict(), ROWS)
    np.testing.assert_allclose(norm(ROWS).predict(training=True), [[-1, -1], [1, 1]])
    assert not norm.running_mean.any()

    def step(x):
        return norm(x).sum().train()

    run = symbolic(step).compile() if is_compiled else step
    run(ROWS), run(ROWS)
    np.testing.assert_allclose(norm.running_mean, 0.19 * MEAN, 1e-6, strict=True)
    np.testing.assert_allclose(norm.running_var, 0.81 + 0.19 * ROWS.var(0, ddof=1), 1e-6)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("way", ["only", "trainable", "training"])
def test_statistics_move_only_in_models_that_the_step_updates(hp, way, affine):
    held, free = (nn.Sequential(hp.BatchNorm(2, affine=affine), hp.Dense(2, 1)) for _ in range(2))
    if way != "only":
        setattr(held, way, False)
    (held(ROWS) + free(ROWS)).train(only=free if way == "only" else None)
    assert not held[0].running_mean.any()
    np.testing.assert_allclose(free[0].running_mean, 0.1 * MEAN, 1e-6)


@pytest.mark.parametrize("factor", [1, 3])
def test_a_model_used_twice_moves_twice_in_order(hp, factor):
    norm = hp.BatchNorm(2)
    (norm(ROWS) + norm(factor * ROWS)).train()
    np.testing.assert_allclose(norm.running_mean, (0.09 + 0.1 * factor) * MEAN, 1e-6)


def test_a_failed_step_moves_no_statistics(hp):
    norm = hp.BatchNorm(2)
    with pytest.raises(NonFiniteError):
        np.log(norm(ROWS)).sum().train()
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0, 0], [1, 1])


def test_a_batch_of_one_row_uses_the_statistics_and_leaves_them(hp):
    norm = hp.BatchNorm(2, eps=0)
    np.testing.assert_allclose(norm(ROWS[:1]).train(), ROWS[:1])
    assert not norm.running_mean.any()


def test_statistics_cannot_move_in_a_scan(hp):
    norm = hp.BatchNorm(2)
    with pytest.raises(UnsupportedError, match="layer_norm"):
        scan(lambda carry, _: (norm(carry), None), hp.constant(ROWS), np.arange(2))
