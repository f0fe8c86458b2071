import numpy as np
import pytest

from dlplugins import ArgumentError, Builtins, Factory, nn
from plugins_contrib import Adam
from tests.helpers import batch, classifier, context, everything


def test_compose_train_predict():
    rng = np.random.default_rng(0)
    centres, y = rng.normal(size=(10, 64)), rng.integers(0, 10, (61, 32))
    *batches, (x_test, y_test) = zip(centres[y] + rng.normal(size=(61, 32, 64)), y, strict=True)

    hp = Factory(Builtins, Adam).new(learning_rate=1e-3, seed=0)
    model = nn.Sequential(hp.Dense(64, 128), nn.relu, hp.Dense(128, 10))
    for x, y in batches:
        loss = nn.cross_entropy(model(x), y).train()
    logits = model(x_test).predict()

    assert loss < 0.5
    assert (type(logits), logits.dtype) == (np.ndarray, np.float32)
    assert np.mean(logits.argmax(-1) == y_test) > 0.9


@pytest.mark.parametrize("dtype", [np.float32, "float64"])
def test_dense_is_affine_in_the_contexts_dtype(machine, dtype):
    dense, x = context(dtype=dtype, machine=machine).Dense(4, 2), np.ones((3, 5, 4))
    expected = x.astype(dtype) @ dense.weight.data + dense.bias.data
    np.testing.assert_allclose(dense(x).predict(), expected, rtol=1e-5, strict=True)


def test_the_seed_fixes_the_weights():
    first, same, other = (context(seed=seed).Dense(3, 3).weight.data for seed in (1, 1, 2))
    assert (first == same).all()
    assert (first != other).all()


def test_weights_are_found_and_named_by_path():
    class Net(nn.Model):
        def __init__(self, hp):
            self.body = nn.Sequential(nn.relu, hp.Dense(2, 2, bias=False))
            self.heads = {"left": [hp.Dense(2, 1)]}
            self.tied = self.body[1].weight
            self.scale = np.exp(hp.DoubleWeight(0.0))

    weights = Net(context()).weights()
    paths = ["body.1.weight", "heads.left.0.weight", "heads.left.0.bias", "scale.0"]
    assert list(weights) == [weight.name for weight in weights.values()] == paths


def test_weights_outside_a_model_have_unique_names():
    hp = context()
    assert len({hp.DoubleWeight(0.0).name for _ in range(5)}) == 5


@pytest.mark.parametrize("freeze", [True, False], ids=["trainable", "only"])
def test_a_part_of_a_model_can_be_left_untrained(hp, freeze):
    model, (x, y) = classifier(hp), batch()
    before = everything(hp, model)
    model[0].trainable = not freeze
    nn.cross_entropy(model(x), y).train(only=None if freeze else model[2])
    after = everything(hp, model)
    changed = {key for key in before if np.any(before[key] != after[key])}
    assert changed == {"step", "2.weight", "2.bias"}


def test_a_plugin_extends_a_built_in_model():
    class Shifted:
        class Dense:
            def forward(self, x):
                return super().forward(x) + 1

    assert context(Shifted).Dense(2, 1, bias=False)([0, 0]).predict() == [1]


def test_sequential_says_how_to_pass_a_list():
    with pytest.raises(ArgumentError, match=r"\*parts"):
        nn.Sequential([nn.relu])
