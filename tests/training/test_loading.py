"""Weights must mean the same where they are loaded: their layout, settings and columns."""

import json
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file

from dlplugins import (
    ArgumentError,
    CheckpointError,
    Defining,
    Models,
    Positive,
    hookimpl,
    load,
    nn,
    save,
)
from plugins_contrib import LearningRate, LoRA
from tests.helpers import batch, context
from tests.training.runs import bits, read_file, write_file

X, Y = batch()
SQUARE = np.arange(16, dtype=np.float32).reshape(4, 4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def refusal(source, model, **options):
    before = bits(model)
    with pytest.raises(CheckpointError) as caught:
        load(source, model, **options)
    assert bits(model) == before
    return str(caught.value)


class Tensor:
    """Stands in for PyTorch's."""

    __module__ = "torch"

    def __array__(self, dtype=None, copy=None):
        return SQUARE


class Parameter(Tensor):
    pass


@pytest.mark.parametrize("kind", [Tensor, Parameter])
def test_pytorchs_tensors_need_a_layout(hp, kind):
    model, state = hp.Dense(4, 4), {"bias": np.zeros(4), "weight": kind()}
    for options in ({}, {"strict": False}, {"weights_only": True}):
        reason = refusal(state, model, **options)
        assert 'layout="dlplugins"' in reason
        assert 'layout="torch"' in reason
        assert "transpose" in reason
    load(state, model, layout="dlplugins")
    assert np.array_equal(model.weight.data, SQUARE)


def test_a_foreign_file_needs_a_layout_and_gives_weights_alone(hp, path):
    save_file({"weight": SQUARE}, path, {"format": "pt"})
    model = hp.Dense(4, 4, bias=False)
    np.sum(model(X)).train()
    reason = refusal(path, model)
    assert "transpose" in reason
    assert "load_file" not in reason
    assert load(path, model, layout="dlplugins") == ([], [])
    assert (model.weight.data.tolist(), hp.step) == (SQUARE.tolist(), 1)


@pytest.mark.parametrize("layout", ["dlplugins", "torch"])
def test_a_layout_changes_nothing_for_our_own_files(hp, path, layout):
    model = hp.Dense(4, 4)
    save(path, model)
    np.sum(model(X)).train()
    load(path, model, layout=layout)
    assert hp.step == 0
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    assert "damaged" in refusal(path, model, layout="dlplugins")


def test_a_dtype_that_numpy_lacks_is_named(path):
    header = json.dumps({"weight": {"dtype": "F8_E5M2", "shape": [1, 1], "data_offsets": [0, 1]}})
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + b"\0")
    assert "F8_E5M2" in refusal(path, context().Dense(1, 1, bias=False), layout="dlplugins")


def test_another_layout_is_refused():
    with pytest.raises(ArgumentError, match="not 'keras'"):
        load({"weight": SQUARE}, context().Dense(4, 4, bias=False), layout="keras")


def adapted(machine, plugin=LoRA, **settings):
    hp = context(LearningRate, plugin, learning_rate=0.1, machine=machine, **settings)
    return hp.Dense(4, 3)


class StrongLoRA(LoRA):
    lora_alpha: Positive = 16.0


@pytest.mark.parametrize("options", [{}, {"weights_only": True}, {"strict": False}], ids=str)
def test_an_adapter_loads_only_at_its_alpha(machine, path, options):
    model, twin = adapted(machine, lora_alpha=32), adapted(machine)
    nn.cross_entropy(model(X), Y).train()
    save(path, model)
    reason = refusal(path, twin, **options)
    assert "lora_alpha=32.0" in reason
    assert "lora_alpha=4.0" in reason
    assert "lora_alpha=16.0" in refusal(path, adapted(machine, StrongLoRA), **options)
    twin.hp.lora_alpha = 32
    load(path, twin, **options)
    np.testing.assert_allclose(twin(X).predict(), model(X).predict(), atol=1e-6)


def test_weights_pass_between_models_with_and_without_lora(hp, machine, path):
    base, model = hp.Dense(4, 3), adapted(machine, lora_alpha=32, seed=1)
    save(path, base)
    load(path, model, weights_only=True, strict=False)
    np.testing.assert_allclose(model(X).predict(), base(X).predict(), atol=1e-6)
    nn.cross_entropy(model(X), Y).train()
    model.merge()
    save(path, model)
    load(path, base, weights_only=True, strict=False)
    np.testing.assert_allclose(base(X).predict(), model(X).predict(), atol=1e-5)


def test_each_part_is_compared_in_its_own_context(path):
    save(path, nn.Sequential(nn.tanh, adapted("numpy", lora_alpha=32)))

    def with_a_new_first_part(alpha):
        return nn.Sequential(adapted("numpy", lora_alpha=8), adapted("numpy", lora_alpha=alpha))

    options = {"weights_only": True, "strict": False}
    assert load(path, with_a_new_first_part(32), **options).unexpected == []
    assert "lora_alpha=4.0" in refusal(path, with_a_new_first_part(4), **options)


class Shaped(Models):
    shaping: Defining[object] | None = None


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        ("pre", None),
        ((1, 2), (1, 3)),
        ({1: np.float32(0.5)}, {1: np.float32(2)}),
        ({"a", "b"}, {"a"}),
        (np.ones(2), np.zeros(2)),
        (np.tanh, np.sin),
        (partial(nn.softmax, axis=0), partial(nn.softmax, axis=1)),
    ],
)
def test_any_plugin_may_declare_what_defines_its_weights(path, saved, other):
    save(path, context(Shaped, shaping=saved).Dense(1, 1))
    assert "`shaping=" in refusal(path, context(Shaped, shaping=other).Dense(1, 1))
    assert load(path, context(Shaped, shaping=saved).Dense(1, 1)) == ([], [])


class Gain:
    def __init__(self, gain):
        self.gain = gain


@pytest.mark.parametrize("make", [lambda k: lambda x: k * x, Gain], ids=["function", "object"])
def test_what_defines_weights_is_compared_by_more_than_its_name(machine, path, make):
    def model(gain):
        return context(Shaped, shaping=make(gain), machine=machine).Dense(1, 1)

    save(path, model(2))
    assert "`shaping` of other code" in refusal(path, model(3))
    assert load(path, model(2)) == ([], [])


class Annealed(LoRA):
    @hookimpl
    def after_epoch(self):
        self.lora_alpha /= 2


def test_a_fit_resumes_although_it_changed_such_a_value(machine, path):
    def fitted(epochs, checkpoint):
        model = adapted(machine, Annealed)
        return model.hp.Trainer(model, nn.cross_entropy).fit([(X, Y)], epochs, None, checkpoint)

    fitted(2, path)
    assert "lora_alpha=1.0" in refusal(path, adapted(machine, Annealed))
    assert fitted(4, path) == fitted(4, path.with_name("whole"))


@pytest.mark.parametrize("options", [{}, {"weights_only": True}, {"strict": False}], ids=str)
def test_columns_go_with_the_weights(hp, path, options):
    model, twin = hp.Dense(2, 1), hp.Dense(2, 1)
    save(path.with_name("none"), model)
    vars(model)["_model_columns"] = [["age", "height"]]
    save(path, model)
    load(path, twin, **options)
    assert vars(twin)["_model_columns"] == [["age", "height"]]
    load(path.with_name("none"), twin, **options)
    assert "_model_columns" not in vars(twin)


def test_the_best_weights_of_a_fit_are_ignored(hp, path):
    model, twin = hp.Dense(4, 4), hp.Dense(4, 4)
    save(path, model)
    tensors, record = read_file(path)
    write_file(path, tensors | {"@best/weight": SQUARE}, record)
    assert load(path, twin) == ([], [])
    assert np.array_equal(twin.weight.data, model.weight.data)
