"""A pretrained model is an ordinary one, for plugins and for data as users hold it."""

import numpy as np
import pandas as pd
import pytest
import tokenizers

from dlplugins import Dataset, nn, recompute, token_mask
from plugins_contrib import ClipByGlobalNorm, GradientAccumulation, WeightAverage
from tests.contrib.pretrained.cases import (
    RECORDED,
    assert_near,
    inputs_for,
    loader,
    losses_of,
    output_of,
    recorded,
    text,
    tiny,
)
from tests.onnx.support import Exported

IDS, MASK = text()


@pytest.mark.parametrize(("name", "where"), [("bert", "native"), ("llama", "numpy")])
def test_fit_on_ragged_rows_with_other_plugins(name, where):
    rng = np.random.default_rng(0)
    labels = np.arange(24) % 2
    rows = [rng.integers(3 + 5 * y, 8 + 5 * y, rng.integers(1, 15)).tolist() for y in labels]
    plugins = ClipByGlobalNorm, GradientAccumulation, WeightAverage
    hp = loader(*plugins, machine=where, accumulation_steps=2)
    model = hp.pretrained(RECORDED / name, classes=2)
    data = Dataset(rows, token_mask(rows), labels, batch_size=6, pad_value=0)
    hp.Trainer(model, nn.cross_entropy).fit(data, 12, progress=False)
    hp.machine = "numpy"
    assert [model([row]).predict().argmax() for row in rows[:6]] == labels[:6].tolist()


def test_an_average_starts_from_the_loaded_weights():
    hp = loader(WeightAverage, machine="numpy")
    model = hp.pretrained(RECORDED / "gpt2")
    with hp.averaged(model):
        assert_near(output_of(model, text()), recorded("gpt2")["output"])


def test_a_group_has_its_own_rate():
    hp = loader(machine="numpy", learning_rate=0)
    model = hp.pretrained(RECORDED / "bert", classes=2, dropout=0)
    hp.group(model.head, learning_rate=0.01)
    before, losses = model.encode(IDS).predict(), losses_of(model, text())
    assert losses[-1] < losses[0]
    assert_near(model.encode(IDS).predict(), before, 0)


def test_recomputed_blocks_train_alike_and_are_saved(tmp_path):
    model = tiny("llama")
    model.blocks = [recompute(block) for block in model.blocks]
    assert_near(losses_of(model, text()), recorded("llama")["losses"])
    model.save_pretrained(tmp_path)
    twin = loader(machine="numpy").pretrained(tmp_path)
    assert_near(output_of(twin, text()), output_of(model, text()))
    np.testing.assert_array_equal(model.generate(IDS[:1]), twin.generate(IDS[:1]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["llama", "vit-image", "resnet-image"])
def test_it_computes_in_the_contexts_dtype(name, dtype):
    model = loader(dtype=dtype, machine="numpy").pretrained(RECORDED / name)
    inputs = [x.astype(float) if x.dtype.kind == "f" else x for x in inputs_for(name)]
    output = output_of(model, inputs)
    assert output.dtype == dtype
    assert_near(output, recorded(name)["output"])


@pytest.mark.parametrize("name", ["roberta-sequence", "gpt2-sequence", "llama", "vit", "resnet"])
def test_it_exports_to_onnx(name, tmp_path):
    inputs, free = inputs_for(name), {}
    if len(inputs) > 1:
        free = {"input_names": ["ids", "mask"]}
        free["dynamic_axes"] = {"ids": {1: "length"}, "mask": {1: "length"}}
    exported = Exported(tiny(name), inputs, tmp_path, **free)
    exported.check(tuple(x[:1, :5] if free else x[:1] for x in inputs), 1e-4)


@pytest.mark.parametrize(
    "held",
    [
        np.ndarray.tolist,
        list,
        np.int32,
        np.uint8,
        np.asfortranarray,
        pd.DataFrame,
        pytest.param(lambda x: pd.Series(x.tolist()), id="a column of lists"),
        pytest.param(lambda x: pytest.importorskip("torch").tensor(x), id="torch"),
    ],
)
def test_tokens_as_users_hold_them(held):
    for name in ("roberta-masked", "gpt2-sequence"):
        model = tiny(name)
        assert_near(model(held(IDS), held(MASK * 1)).predict(), model(IDS, MASK).predict(), 0)
    model = tiny("gpt2")
    tokens = model.generate(held(IDS[:1]), held(MASK[:1] * 1), max_new_tokens=2)
    np.testing.assert_array_equal(tokens, model.generate(IDS[:1], max_new_tokens=2), strict=True)


def test_a_tokenizers_encodings():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 3, "b": 4}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.enable_padding()
    encoded, model = words.encode_batch(["a b a", "b"]), tiny("bert-sequence")
    output = model([x.ids for x in encoded], [x.attention_mask for x in encoded]).predict()
    assert_near(output[1:], model([[4]]).predict())
    with pytest.raises(TypeError, match=r"\.ids"):
        model(encoded)
