import errno
import importlib
import os
import pickle
import sys
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dlplugins import ArgumentError, CheckpointError, Dataset, State, load, nn, save
from dlplugins.symbolic.shared import SharedVariable
from dlplugins.training import files
from plugins_contrib import Adam, Momentum
from tests.helpers import assert_close, context, everything
from tests.training.runs import bits, make_trainer, network, rows, take_steps


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def saved(path):
    trainer = make_trainer()
    take_steps(trainer.model, 3)
    save(path, trainer.model)
    return trainer


def refusal(source, model=None, **options):
    """Why loading fails. It must leave the model as it was."""
    model = model or make_trainer(seed=1).model
    before = bits(model)
    with pytest.raises(CheckpointError) as caught:
        load(source, model, **options)
    assert bits(model) == before
    return str(caught.value).replace(str(source), "")


def test_weights_state_step_and_random_state_come_back(saved, path):
    other = make_trainer(seed=1)
    assert load(str(path), other.model) == ([], [])
    assert_close(everything(other.hp, other.model), everything(saved.hp, saved.model), 0)
    assert np.array_equal(other.model[1].running_var, saved.model[1].running_var)
    assert other.hp.rng.random() == saved.hp.rng.random()
    assert (
        other.hp.random.normal(3).predict().tolist() == saved.hp.random.normal(3).predict().tolist()
    )
    assert set(saved.model.weights()) < set(load_file(path))


@pytest.mark.parametrize("steps", [0, 2])
def test_loading_rewinds_a_model_that_trained_on(machine, path, steps):
    model = make_trainer(machine).model
    take_steps(model, steps)
    save(path, model)
    take_steps(model, 3)
    first = bits(model)
    load(path, model)
    take_steps(model, 3)
    assert bits(model) == first


class Remembering(nn.Model):
    memory = State(np.zeros(1, np.float32))
    calls = State(0)

    def __init__(self, hp):
        self.dense, self.totals = hp.Dense(1, 1), {"seen": [SharedVariable(0.0)]}
        self.memory = np.zeros(1, np.float32)


@pytest.mark.parametrize("memory", [np.array([0.1]), np.arange(3), np.zeros((2, 0))])
def test_state_keeps_the_shape_and_dtype_that_it_came_to_have(path, memory):
    model, other = Remembering(context()), Remembering(context())
    model.memory, model.calls = memory, 7
    model.totals["seen"][0].set_value(2.5)
    save(path, model)
    load(path, other)
    np.testing.assert_array_equal(other.memory, memory, strict=True)
    assert (other.calls, type(other.calls), other.totals["seen"][0].get_value()) == (7, int, 2.5)


def test_a_model_of_another_dtype_keeps_its_own(saved, path):
    model = make_trainer(dtype="float64").model
    load(path, model)
    assert model[0].weight.data.dtype == model[1].running_mean.dtype == np.float64
    assert np.array_equal(model[0].weight.data, saved.model[0].weight.data)


def test_a_renamed_module_still_loads(tmp_path, path, monkeypatch):
    code = "from dlplugins import nn\nclass Net(nn.Sequential): pass\n"
    for name in ("old_home", "new_home"):
        (tmp_path / f"{name}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    old = importlib.import_module("old_home").Net(context().Dense(2, 2))
    new = importlib.import_module("new_home").Net(context(seed=1).Dense(2, 2))
    save(path, old)
    del sys.modules["old_home"], sys.modules["new_home"]
    (tmp_path / "old_home.py").unlink()
    load(path, new)
    assert bits(new) == bits(old)


def two_contexts(seed):
    first = context(Adam, seed=seed, machine="numpy")
    second = context(Adam, seed=seed + 1, machine="numpy")
    model = nn.Sequential(first.Dense(4, 4), first.Dense(4, 4), second.Dense(4, 3))
    model[1].weight = model[0].weight
    return second, model


@pytest.mark.parametrize("by_fit", [False, True])
def test_several_contexts_and_tied_weights_come_back(path, by_fit):
    (hp, model), (_, other) = two_contexts(0), two_contexts(5)
    np.sum(model[2].bias).train()
    take_steps(model, 1)
    model[0].trainable = model[1].trainable = False
    hp.Trainer(model, nn.cross_entropy).fit(Dataset(*rows()), 2, checkpoint=path)
    if not by_fit:
        save(path, model)
    load(path, other)
    assert bits(other) == bits(model)
    assert other[1].weight is other[0].weight
    assert "1.weight" not in load_file(path)


@pytest.mark.parametrize("length", [0, 5, 8, 100, -1])
def test_a_truncated_file_is_named(saved, path, length):
    path.write_bytes(path.read_bytes()[:length])
    assert "truncated" in refusal(path)


def test_a_flipped_bit_anywhere_is_noticed(saved, path):
    whole, model = path.read_bytes(), make_trainer().model
    for position in [*range(0, len(whole), 29), len(whole) - 1]:
        content = bytearray(whole)
        content[position] ^= 1
        path.write_bytes(content)
        reason = refusal(path, model)
        assert "damaged" in reason or "foreign" in reason


@pytest.mark.parametrize(
    "content", [pickle.dumps({"a": [1] * 9}), b"a,b\n1,2\n3,4\n"], ids=["pickle", "text"]
)
def test_a_foreign_file_is_named(path, content):
    path.write_bytes(content)
    assert "foreign" in refusal(path)


def test_foreign_safetensors_load_as_the_error_advises(saved, path):
    save_file(load_file(path), path)
    assert 'layout="dlplugins"' in refusal(path)
    model = make_trainer(seed=1).model
    load(path, model, layout="dlplugins")
    assert np.array_equal(model[0].weight.data, saved.model[0].weight.data)


def test_a_newer_file_is_named(saved, path):
    with mock.patch.object(files, "FORMAT", files.FORMAT + 1):
        save(path, saved.model)
    assert "newer" in refusal(path)


def test_weights_only_leaves_the_context_alone(saved, path):
    hp = context(Momentum, learning_rate=0.1, seed=1)
    model = network(hp)
    assert "weights_only=True" in refusal(path, model)
    before = bits(model)
    load(path, model, weights_only=True)
    assert np.array_equal(model[1].running_mean, saved.model[1].running_mean)
    assert np.array_equal(model[4].weight.data, saved.model[4].weight.data)
    tensors, record = bits(model)
    assert all(tensors[name] == before[0][name] for name in tensors if "@" in name)
    assert record == before[1]


def test_names_that_differ_are_refused_or_returned(saved, path):
    hp = make_trainer(seed=1).hp
    model = nn.Sequential(hp.Dense(4, 5), hp.BatchNorm(5), hp.Dense(5, 3))
    assert "lacks `2.weight`" in refusal(path, model)
    missing, unexpected = load(path, model, weights_only=True, strict=False)
    assert (missing, unexpected) == (["2.weight", "2.bias"], ["4.bias", "4.weight"])
    assert np.array_equal(model[0].weight.data, saved.model[0].weight.data)


def test_a_dict_is_loaded_in_the_models_dtype():
    model = context().Dense(1, 2)
    load({"weight": [[1, 2]], "bias": np.array([3.0, 4.0])}, model)
    np.testing.assert_array_equal(model.bias.data, np.float32([3, 4]), strict=True)


@pytest.mark.parametrize(
    ("bias", "why"), [([1], "shape (1,)"), (["a", "b"], "text"), ([1e300, 0], "float32")]
)
def test_one_bad_array_loads_nothing(bias, why):
    reason = refusal({"weight": [[1, 2]], "bias": bias}, context().Dense(1, 2))
    assert "`bias`" in reason
    assert why in reason


def test_swapped_arguments_are_named(saved, path):
    with pytest.raises(ArgumentError, match=r"nn\.Model"):
        save(saved.model, path)


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_full_disk_leaves_the_old_file_alone(saved, path, call):
    old = path.read_bytes()
    take_steps(saved.model, 1)
    full = OSError(errno.ENOSPC, "No space left")
    with mock.patch.object(os, call, side_effect=full), pytest.raises(OSError, match="No space"):
        save(path, saved.model)
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]


def test_saving_removes_what_a_killed_save_left_long_ago(saved, path):
    old, recent = (path.with_name(f".{path.name}.{digit * 8}.partial") for digit in "01")
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    save(path, saved.model)
    assert set(path.parent.iterdir()) == {path, recent}
