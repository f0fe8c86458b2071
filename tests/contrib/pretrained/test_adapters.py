"""LoRA that is aimed by `lora_targets`."""

import copy
import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file

from dlplugins import CompositionError, UnsupportedError, load, nn, save
from plugins_contrib import LoRA
from tests.contrib.pretrained.cases import (
    RECORDED,
    assert_near,
    inputs_for,
    loader,
    losses_of,
    output_of,
    prompt,
    recorded,
    text,
)
from tests.helpers import batch, classifier


def adapted(name, targets=("*attention*",), machine="numpy", **options):
    hp = loader(LoRA, lora_targets=targets, lora_rank=2, machine=machine)
    return hp, hp.pretrained(RECORDED / name, **options)


def trainable(model):
    return {path for path, weight in model.weights().items() if weight.trainable}


def test_only_the_targets_and_a_new_head_train():
    _, model = adapted("bert-masked", ["*.query", "blocks.1.expand"], classes=3)
    targets = "blocks.0.attention.query", "blocks.1.attention.query", "blocks.1.expand"
    expected = {f"{path}.lora_{part}" for path in targets for part in ("down", "up")}
    expected |= {f"head.{x}.{y}" for x in ("pooler", "output") for y in ("weight", "bias")}
    before = {path: weight.data for path, weight in model.weights().items()}
    losses_of(model, text())
    changed = {path for path, x in model.weights().items() if (x.data != before[path]).any()}
    assert changed == trainable(model) == expected


@pytest.mark.parametrize("targets", [None, "*"])
def test_every_loaded_dense_can_be_a_target(targets):
    _, model = adapted("bert-sequence", targets, classes=2)
    assert {path for path in trainable(model) if "lora" not in path} == {
        "head.output.weight",
        "head.output.bias",
    }
    assert "head.pooler.lora_up" in trainable(model) and model.head.output.lora_up is None


def test_frozen_batch_norms_keep_their_statistics():
    _, model = adapted("resnet-image", None, classes=2)
    inputs = inputs_for("resnet")
    before = model.encode(*inputs).predict()
    losses = losses_of(model, inputs)
    assert losses[-1] < losses[0]
    assert_near(model.encode(*inputs).predict(), before, 0)


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(CompositionError, match=r"'q_proj'.*blocks\.0\.attention\.query"):
        adapted("llama", ["*attention*", "q_proj"])


def test_a_users_own_model_is_adapted_on_request(machine):
    hp = loader(LoRA, lora_targets="0", machine=machine)
    model, (x, y) = classifier(hp), batch()
    with pytest.raises(CompositionError, match=r"hp\.adapt"):
        model(x)
    hp.adapt(model, new=[model[2]])
    assert trainable(model) == {"0.lora_down", "0.lora_up", "2.weight", "2.bias"}
    nn.cross_entropy(model(x), y).train()
    before = model(x).predict()
    hp.adapt(model, new=[model[2]])
    assert model[0].lora_up.data.any()
    assert_near(model(x).predict(), before, 0)


def test_a_second_model_does_not_pass_for_adapted(machine):
    hp, (x, y) = loader(LoRA, lora_targets="0", machine=machine), batch()
    first, second, head = classifier(hp), classifier(hp), hp.Dense(3, 3)
    hp.adapt(first)
    with pytest.raises(CompositionError, match=r"hp\.adapt"):
        second(x)
    with pytest.raises(CompositionError, match="matches no"):
        hp.adapt(head)
    hp.adapt(head, new=[head])
    second.trainable = False
    (nn.cross_entropy(head(first(x)), y) + nn.mse_loss(first(x), second(x))).train()
    assert trainable(head) == {"weight", "bias"}


def test_adapting_again_does_not_lose_what_was_learnt():
    hp, model = adapted("bert")
    losses_of(model, text())
    before = output_of(model, text())
    hp.adapt(model, new=[model.blocks[1]])
    assert_near(output_of(model, text()), before, 0)


def test_an_adapter_is_saved_alone_and_loads_into_a_twin(tmp_path):
    (_, model), (_, twin) = (adapted("gpt2", classes=2) for _ in range(2))
    losses_of(model, text())
    save(tmp_path / "adapter", model, trainable_only=True)
    assert set(load_file(tmp_path / "adapter")) & set(model.weights()) == trainable(model)
    load(tmp_path / "adapter", twin)
    for each in (twin, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_near(output_of(each, text()), output_of(model, text()), 0)


@pytest.mark.parametrize(
    ("name", "targets"),
    [("gpt2", "*.value"), ("llama", "*"), ("llama-sharded", None), ("bert-masked", "*")],
)
def test_merging_and_saving_keep_the_outputs(name, targets, tmp_path):
    (hp, model), inputs = adapted(name, targets), inputs_for(name)
    assert_near(output_of(model, inputs), recorded(name)["output"])
    losses_of(model, inputs)
    tuned = output_of(model, inputs)
    assert abs(tuned - recorded(name)["output"]).max() > 0.01
    model.save_pretrained(tmp_path)
    assert_near(output_of(loader(machine="numpy").pretrained(tmp_path), inputs), tuned)
    ups = [weight for path, weight in model.weights().items() if path.endswith("lora_up")]
    model.blocks[0].attention.value.merge()
    assert sum(not up.data.any() for up in ups) == 1
    hp.merge(model)
    assert not any(up.data.any() for up in ups)
    assert_near(output_of(model, inputs), tuned)


def test_a_model_generates_with_its_adapters_and_after_merging_them():
    hp, model = adapted("llama")
    before = model.generate(prompt(3), stop_tokens=())
    losses_of(model, text(), steps=10)
    tuned = model.generate(prompt(3), stop_tokens=())
    assert (tuned != before).any()
    hp.merge(model)
    np.testing.assert_array_equal(model.generate(prompt(3), stop_tokens=()), tuned)


def test_none_is_merged_if_one_is_tied():
    hp, model = adapted("bert")
    losses_of(model, text())
    model.tied = model.blocks[1].attention.value.weight
    with pytest.raises(UnsupportedError, match=r"blocks\.1\.attention\.value.*TextModel\.tied"):
        hp.merge(model)
    assert model.blocks[0].attention.value.lora_up.data.any()
