"""`MixedPrecision` and `Quantized`, and what they do to the other features."""

import copy
import pickle
from unittest import mock

import numpy as np
import onnxruntime
import pytest
from ml_dtypes import bfloat16
from safetensors import safe_open

import plugins_contrib as contrib
from dlplugins import (
    ArgumentError,
    Builtins,
    CompositionError,
    Dataset,
    Factory,
    NonFiniteError,
    ShapeError,
    UnsupportedError,
    add_update,
    grad,
    load,
    nn,
    only_if,
    open_tensors,
    save,
    save_tensors,
    symbolic,
    vmap,
)
from dlplugins.onnx import export
from dlplugins.runtime.native_call import NativeCall
from plugins_contrib import Adam, LearningRate, LoRA, MixedPrecision, Pretrained, Quantized
from tests.contrib.pretrained.cases import RECORDED, prompt
from tests.helpers import context

BOTH = pytest.mark.parametrize("plugin", [MixedPrecision, Quantized])
MACHINES = pytest.mark.parametrize("machine", ["numpy", "native"])
TOKENS = np.random.default_rng(0).integers(0, 200, 48)
LABELS = TOKENS % 3


def network(hp):
    return nn.Sequential(hp.Embedding(200, 128), hp.Dense(128, 96), nn.relu, hp.Dense(96, 3))


def frozen(hp):
    model = network(hp)
    model.trainable = False
    return model


def train(model, steps):
    return [nn.cross_entropy(model(TOKENS), LABELS).train() for _ in range(steps)]


def storages(model):
    return [w.storage for w in model.weights().values() if w.ndim == 2 and not w.trainable]


def assert_same_weights(model, other):
    for path, weight in model.weights().items():
        np.testing.assert_array_equal(weight.data, other.weights()[path].data, strict=True)
        assert weight.storage == other.weights()[path].storage


@pytest.mark.parametrize(
    "name", ["AdamW", "Lion", "Muon", "Shampoo", "SOAP", "ScheduleFree", "Sophia", "KFAC", "LBFGS"]
)
def test_every_optimizer_trains_as_it_does_in_float32(name):
    def losses(*plugins):
        optimizers = [Adam] * (name == "Muon") + [getattr(contrib, name)]
        settings = {} if name == "LBFGS" else {"learning_rate": 1e-3}
        hp = context(*optimizers, *plugins, machine="numpy", **settings)
        found = train(model := network(hp), 3)
        assert (
            {w.data.dtype for w in model.weights().values()} == {found[0].dtype} == {np.dtype("f4")}
        )
        return found

    exact, mixed = losses(), losses(MixedPrecision)
    assert mixed != exact
    # A line search takes long steps, whose length follows from small differences.
    np.testing.assert_allclose(mixed, exact, atol=0.1 if name == "LBFGS" else 0.005)


def test_recurrent_layers_and_attention_round_alike_on_both_machines():
    def results(*plugins, machine):
        hp, x = context(*plugins, machine=machine), np.random.default_rng(0).normal(size=(4, 6, 8))
        lstm, block = hp.LSTM(8, 16), hp.TransformerBlock(16, 2)
        out = block(lstm(x.astype(np.float32))[0], causal=True)
        return hp.predict([out, grad((out**2).mean(), lstm.cells[0].hidden_weight)])

    found = (results(MixedPrecision, machine=machine) for machine in ("numpy", "native"))
    for exact, interpreted, native in zip(results(machine="numpy"), *found, strict=True):
        error = np.linalg.norm(interpreted - exact)
        assert 1e-4 < error / np.linalg.norm(exact) < 0.02
        assert np.linalg.norm(native - interpreted) < error / 3


def test_products_with_vectors_or_of_float64_are_exact():
    hp, x = context(MixedPrecision), np.full((4, 4), 1 + 2**-12, np.float32)
    np.testing.assert_array_equal(np.einsum("ij->ji", hp.NDArrayLayer(x)).predict(), x)
    for a, b in ((x, x[0]), (x.astype(float), x)):
        np.testing.assert_allclose((hp.NDArrayLayer(a) @ b).predict(), a @ b, 1e-6)


@BOTH
def test_a_mapped_layer_is_as_a_batch_is(plugin):
    dense, x = context(plugin).Dense(40, 5), np.random.default_rng(0).normal(size=(3, 40))
    np.testing.assert_allclose(vmap(dense)(x).predict(), dense(x).predict(), atol=1e-6)
    with pytest.raises(ShapeError, match="39"):
        dense(x[:, 1:])


def test_frozen_weights_take_a_half_and_a_quarter():
    exact = frozen(context())
    for plugin, share, error in ((MixedPrecision, 0.51, 2**-8), (Quantized, 0.28, 2**-6)):
        pairs = list(
            zip(*(x.weights().values() for x in (frozen(context(plugin)), exact)), strict=True)
        )
        assert sum(w.nbytes for w, _ in pairs) <= share * sum(w.nbytes for _, w in pairs)
        for weight, whole in pairs:
            assert weight.data.dtype == weight.dtype == np.float32
            assert abs(weight.data - whole.data).max() <= error * abs(whole.data).max()


def test_outliers_cost_only_their_neighbours_their_precision():
    x = np.random.default_rng(0).normal(size=(8, 256)).astype(np.float32)
    x[:, 7] = 500
    dense = context(Quantized).Dense(256, 16, bias=False)
    dense.weight.data = dense.weight.data * (np.arange(256) >= 32)[:, None]
    exact = x @ dense.weight.data
    assert np.linalg.norm(dense(x).predict() - exact) < 0.01 * np.linalg.norm(exact)


def test_a_padding_row_stays_zero():
    assert not context(Quantized).Embedding(9, 4, padding_idx=2)([2]).predict().any()


def test_freezing_or_assigning_after_training_has_begun_loses_nothing():
    hp = context(Adam, MixedPrecision, learning_rate=0.01)
    model, follower = network(hp), frozen(hp)
    train(model, 1)
    before = model[1].weight.data
    model.trainable = False
    follower[1].weight.data = before
    for each in (model, follower):
        np.testing.assert_array_equal(each[1].weight.data, before)
    hp.adapt(model)
    assert storages(model) == ["bfloat16"] * 3


@BOTH
def test_a_follower_in_a_context_that_never_steps_moves(plugin):
    weight = frozen(context(plugin))[1].weight
    weight.data = start = np.ones(weight.shape, np.float32)
    assert weight.storage
    for _ in range(100):
        weight.data = 0.999 * weight.data + 0.002 * start
    np.testing.assert_allclose(weight.data, 2 - 0.999**100, 1e-4)


def test_code_for_another_storage_is_never_run():
    """As when another thread thaws the weight between a call's checks and its run."""
    dense = context(MixedPrecision, machine="native").Dense(16, 16)
    dense.trainable, x = False, np.ones((4, 16), np.float32)
    predict, run = symbolic(lambda x: dense(x)).compile(), NativeCall._run
    expected = predict(x)

    def thawed_first(*arguments):
        dense.trainable = True
        return run(*arguments)

    with mock.patch.object(NativeCall, "_run", thawed_first):
        np.testing.assert_allclose(predict(x), expected, atol=1e-6)


@MACHINES
def test_a_compiled_step_can_move_a_frozen_target(machine):
    hp = context(LearningRate, MixedPrecision, learning_rate=0.0, machine=machine)
    online, target = (
        hp.NDArrayWeight(np.full((2, 2), n, np.float32), trainable=n > 1) for n in (2, 1)
    )

    @symbolic
    def step():
        loss = (online @ target).sum().train()
        only_if(hp.step % 2 == 0, lambda: add_update(target, target * 0.999 + online * 0.001))
        return loss

    compiled = step.compile()
    for _ in range(6):
        compiled()
    np.testing.assert_allclose(target.data, 2 - 0.999**3, 1e-6)


@BOTH
def test_a_thawed_weight_trains_in_float32(plugin):
    model = frozen(context(Adam, plugin, learning_rate=0.01, machine="native"))
    predict = symbolic(lambda tokens: model(tokens)).compile()
    before = predict(TOKENS)
    model.trainable = True
    first, *_, last = train(model, 4)
    assert last < first
    assert not any(weight.storage for weight in model.weights().values())
    assert not np.allclose(predict(TOKENS), before)
    np.testing.assert_allclose(predict(TOKENS), model(TOKENS).predict(), atol=1e-5)


@BOTH
def test_adapters_train_on_top_in_any_order_and_merge(plugin):
    found = []
    for plugins in ((LoRA, plugin), (plugin, LoRA)):
        hp = context(Adam, *plugins, learning_rate=0.02, machine="numpy")
        hp.adapt(model := network(hp))
        base = model[1].weight.data
        found.append(train(model, 12))
        np.testing.assert_array_equal(model[1].weight.data, base)
    np.testing.assert_allclose(*found, atol=0.01)
    assert found[0][-1] < found[0][0] / 2
    before, merged = model(TOKENS).predict(), model[1].merged_weight()
    hp.merge(model)
    np.testing.assert_array_equal(model[1].weight.data, merged)
    np.testing.assert_allclose(model(TOKENS).predict(), before, atol=0.03 * abs(before).max())


def with_small_adapter(plugin):
    dense = context(LoRA, plugin).Dense(64, 64)
    dense.lora_up.data = np.random.default_rng(0).normal(size=(4, 64)) * 1e-4
    return dense, dense.merged_weight() - dense.weight.data


def test_a_small_adapter_outlasts_merging_and_quantizing_again():
    dense, change = with_small_adapter(Quantized)
    base = dense.weight.data
    dense.merge()
    dense.hp.adapt(dense)
    np.testing.assert_allclose(dense.weight.data - base, change, atol=1e-8)
    wide = np.tile(dense.weight.data, (16, 16)) * np.linspace(1, 2, 1024, dtype=np.float32)
    shuffled = np.random.default_rng(0).permuted(np.tile(change, (16, 16)), axis=0) * 2
    (again := context(Quantized).Dense(1024, 1024)).weight.data = wide
    grid = again.weight.data
    (again := context(Quantized).Dense(1024, 1024)).weight.data = grid + shuffled
    assert np.vdot(again.weight.data - grid, shuffled) / np.vdot(shuffled, shuffled) > 0.9


def test_an_adapter_that_products_would_round_away_is_not_merged():
    dense, _ = with_small_adapter(MixedPrecision)
    with pytest.raises(UnsupportedError, match="round"):
        dense.merge()
    assert dense.lora_up.data.any()


def test_fit_refuses_a_quantized_model_with_nothing_to_train():
    hp = context(Adam, Quantized)
    with pytest.raises(ArgumentError, match="LoRA"):
        hp.Trainer(network(hp), nn.cross_entropy).fit(Dataset(TOKENS, LABELS))


def test_a_window_of_rounded_products_is_a_large_batch():
    def change(*batches):
        plugins = LearningRate, MixedPrecision, contrib.GradientAccumulation
        model = network(context(*plugins, learning_rate=1.0, accumulation_steps=len(batches)))
        before = model[1].weight.data
        for tokens in batches:
            out = model(tokens)
            (np.einsum("ij,ij->", out, out) / len(tokens)).train()
        return model[1].weight.data - before

    whole = change(TOKENS)
    assert np.linalg.norm(change(TOKENS[:10], TOKENS[10:]) - whole) < 0.01 * np.linalg.norm(whole)


@BOTH
def test_a_checkpoint_is_small_and_needs_no_original(plugin, tmp_path):
    save(whole := tmp_path / "whole", frozen(context(seed=1)))
    load(whole, model := frozen(context(plugin)))
    save(small := tmp_path / "small", model)
    assert small.stat().st_size < whole.stat().st_size * (0.31 if plugin is Quantized else 0.52)
    with safe_open(small, "numpy") as file:
        assert file.get_slice("1.weight").get_dtype() == ("I8" if plugin is Quantized else "BF16")
    load(small, again := frozen(context(plugin, seed=2)))
    assert_same_weights(again, model)
    for source in (small, tmp_path / "torch"):
        save(tmp_path / "torch", model, layout="torch")
        load(source, plain := network(context()), layout="torch", weights_only=True)
        for path, weight in plain.weights().items():
            np.testing.assert_array_equal(weight.data, model.weights()[path].data)


@pytest.mark.filterwarnings("error")
def test_an_adapter_moves_between_a_base_and_its_quantized_form(tmp_path):
    models = [
        network(context(Adam, LoRA, *plugins, learning_rate=0.02)) for plugins in ([], [Quantized])
    ]
    for source, target in (models, models[::-1]):
        source[0].trainable = target[0].trainable = False
        train(source, 1)
        save(tmp_path / "adapter", source, trainable_only=True)
        load(tmp_path / "adapter", target)
        np.testing.assert_array_equal(target[1].lora_up.data, source[1].lora_up.data)


def test_a_load_that_fails_leaves_the_weights_as_they_were():
    model = network(context(Quantized))
    before, arrays = copy.deepcopy(model), {p: w.data + 1 for p, w in model.weights().items()}
    arrays["3.weight"][0, 0] = np.nan
    with pytest.raises(NonFiniteError, match="int8"):
        load(arrays, model)
    assert_same_weights(model, before)


@pytest.mark.parametrize("trainable", [False, True])
def test_a_weight_that_was_held_whole_is_loaded_whole(tmp_path, trainable):
    hp = context(Adam, MixedPrecision, learning_rate=0.01)
    train(model := network(hp), 1)
    model.trainable = trainable
    save(tmp_path / "model", model)
    load(tmp_path / "model", again := frozen(context(Adam, MixedPrecision, learning_rate=0.01)))
    assert_same_weights(again, model)
    load(tmp_path / "model", again, weights_only=True)
    assert all(storages(again))


@BOTH
def test_a_resumed_fit_and_a_copy_go_on_as_the_original_does(plugin, tmp_path):
    def fitted(*stops):
        for epochs in stops:
            hp = context(
                Adam, LoRA, plugin, contrib.WeightAverage, learning_rate=0.01, machine="numpy"
            )
            hp.adapt(model := network(hp))
            trainer, data = (
                hp.Trainer(model, nn.cross_entropy),
                Dataset(TOKENS, LABELS, batch_size=20),
            )
            trainer.fit(data, epochs=epochs, checkpoint=tmp_path / str(stops), progress=False)
        return model

    straight = fitted(3)
    assert_same_weights(fitted(1, 3), straight)
    for twin in (copy.deepcopy(straight), pickle.loads(pickle.dumps(straight))):
        assert_same_weights(twin, straight)
        np.testing.assert_array_equal(twin(TOKENS).predict(), straight(TOKENS).predict())


@BOTH
def test_a_pretrained_model_generates(plugin):
    exact = context(Pretrained, machine="numpy").pretrained(RECORDED / "llama")
    hp = context(Pretrained, plugin, machine="native")
    model = hp.pretrained(RECORDED / "llama", trainable=False)
    assert all(storages(model))
    tokens = model.generate(prompt(5), max_new_tokens=6, stop_tokens=())
    logits = exact(tokens[:, :-1]).predict()[0, 4:]
    chosen = np.take_along_axis(logits, tokens[0, 5:, None], -1)[:, 0]
    np.testing.assert_allclose(chosen, logits.max(-1), atol=0.1 * logits.std())


def test_a_new_head_trains_on_a_quantized_body():
    model = context(Pretrained, Quantized).pretrained(RECORDED / "llama", classes=3)
    weights = model.weights().items()
    assert [path for path, w in weights if w.ndim == 2 and not w.storage] == ["head.output.weight"]
    assert model.head.output.weight.trainable


@BOTH
def test_onnx_rounds_as_the_model_does(plugin, tmp_path):
    model = frozen(context(plugin))
    export(model, TOKENS[:5], tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: TOKENS})
    assert np.median(abs(found - model(TOKENS).predict())) < 1e-6


@BOTH
def test_what_it_cannot_do_is_refused_by_name(plugin, monkeypatch):
    with pytest.raises(CompositionError, match=f"{plugin.__name__}.*float64"):
        context(plugin, dtype=np.float64)
    monkeypatch.setattr(contrib.Cuda, "__init__", lambda self: None)
    with pytest.raises(CompositionError, match=f"{plugin.__name__}.*Cuda"):
        Factory(Builtins, plugin, contrib.Cuda).new()


def test_bfloat16_arrays_stay_so_in_frozen_weights_and_in_files(tmp_path):
    x, hp = np.random.default_rng(0).normal(size=(3, 4)).astype(bfloat16), context()
    weight = hp.NDArrayWeight(x, trainable=False)
    assert (weight.storage, weight.nbytes) == ("bfloat16", x.nbytes)
    np.testing.assert_array_equal((weight * x).predict(), x.astype(np.float32) ** 2, strict=True)
    save_tensors(tmp_path / "x", {"x": x.T, "empty": x[:0]})
    with safe_open(tmp_path / "x", "numpy") as file, open_tensors(tmp_path / "x") as tensors:
        assert file.get_slice("x").get_dtype() == "BF16"
        np.testing.assert_array_equal(np.asarray(tensors["x"]), x.T.astype(np.float32), strict=True)
    with pytest.raises(ArgumentError, match="int4"):
        weight.store_frozen_as("int4")
