"""`save(..., trainable_only=True)`."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from dlplugins import CheckpointError, Dataset, DLPluginsWarning, load, nn, save
from plugins_contrib import Adam, LoRA, WeightAverage
from tests.helpers import context
from tests.training.runs import bits, rows, take_steps


@pytest.fixture
def path(tmp_path):
    return tmp_path / "adapter.safetensors"


class Tuned(nn.Model):
    def __init__(self, *plugins, seed=0, machine="numpy"):
        self.hp = hp = context(Adam, *plugins, seed=seed, machine=machine)
        self.body = nn.Sequential(hp.Dense(4, 5), hp.BatchNorm(5))
        self.norm, self.head = hp.BatchNorm(5, affine=False), hp.Dense(5, 3)
        self.scale, self.seen = np.arange(4, dtype="f"), np.ones(99)
        self.body.trainable = False

    def forward(self, x):
        return self.head(nn.dropout(self.norm(self.body(x * self.scale)), 0.25))

    def recall(self):
        return self.seen


@pytest.fixture
def saved(path):
    take_steps(model := Tuned(), 2)
    save(path, model, trainable_only=True)
    return model


def test_it_holds_only_what_trains_and_resumes_exactly(machine, path):
    model, twin = Tuned(WeightAverage, machine=machine), Tuned(WeightAverage, machine=machine)
    take_steps(model, 2)
    save(path, model, trainable_only=True)
    owners = {name.partition("@")[0] for name in load_file(path) if not name.startswith("@0.")}
    assert owners == {"head.weight", "head.bias", "norm", "norm.running_mean", "norm.running_var"}
    assert load(path, twin) == ([], [])
    for each in (model, twin):
        take_steps(each, 2)
    assert bits(twin) == bits(model)


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("trainable", [False, True])
def test_the_twin_need_not_be_frozen_alike(saved, path, trainable, weights_only):
    (twin := Tuned()).trainable = trainable
    assert load(path, twin, weights_only=weights_only) == ([], [])
    assert np.array_equal(twin(rows()[0]).predict(), saved(rows()[0]).predict())


def test_another_base_is_named_and_left_as_it_is(saved, path):
    twin = Tuned(seed=1)
    twin.body[1].running_mean, twin.scale = np.ones(5, "f"), -twin.scale
    before = twin.body[0].weight.data
    with pytest.warns(DLPluginsWarning, match="`body.0.weight`.*`body.1.running_mean`, `scale`,"):
        load(path, twin)
    assert np.array_equal(twin.body[0].weight.data, before)
    assert (twin.body[1].running_mean[0], twin.scale[1]) == (1, -1)
    assert np.array_equal(twin.head.weight.data, saved.head.weight.data)


def test_a_base_of_other_names_loads(saved, path):
    twin = Tuned()
    twin.body = nn.Sequential(nn.relu, *twin.body.parts)
    with pytest.warns(DLPluginsWarning, match="`body.0.weight`"):
        assert load(path, twin) == ([], [])


def test_it_is_strict_about_what_trains(saved, path):
    more, fewer = Tuned(), Tuned()
    more.extra, fewer.head.bias = more.hp.Dense(1, 1, bias=False), None
    for twin, cause in ((more, "lacks `extra.weight`"), (fewer, "also has `head.bias`")):
        before = bits(twin)
        with pytest.raises(CheckpointError, match=cause):
            load(path, twin)
        assert bits(twin) == before


def test_an_adapter_is_small_and_fits_its_base_in_bfloat16(path):
    model, twin = (context(Adam, LoRA, machine="numpy", seed=0).Dense(512, 512) for _ in "ab")
    np.sum(model(np.ones(512))).train()
    save(path, model, trainable_only=True)
    assert path.stat().st_size < model.weight.data.nbytes / 15
    twin.weight.data = ((twin.weight.data.view(np.uint32) + 0x8000) & 0xFFFF0000).view("f")
    load(path, twin)
    assert np.array_equal(twin.lora_up.data, model.lora_up.data)


def test_fit_goes_on_from_it_and_writes_a_whole_checkpoint(saved, path):
    trainer = (twin := Tuned()).hp.Trainer(twin, nn.cross_entropy)
    trainer.fit(Dataset(*rows(), batch_size=10), 1, checkpoint=path, resume=True, progress=False)
    assert twin.hp.step == 3
    assert "body.0.weight" in load_file(path)


def test_a_model_that_is_all_frozen_is_refused(path):
    (model := Tuned()).trainable = False
    with pytest.raises(CheckpointError, match="No weight is trainable"):
        save(path, model, trainable_only=True)
