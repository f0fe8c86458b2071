"""What every built-in model shares, and how weights start."""

import copy
import pickle

import numpy as np
import pytest

from dlplugins import nn
from plugins_contrib import Adam
from tests.helpers import assert_close, context, everything

X = np.random.default_rng(0).normal(size=(2, 4, 4))
MODELS = {
    "Dense": (4, 2),
    "Conv1d": (4, 2, 3),
    "Conv2d": (2, 2, 3),
    "Embedding": (2, 3),
    "Dropout": (),
    "BatchNorm": (4,),
    "LayerNorm": (4,),
    "GroupNorm": (2, 4),
    "RNN": (4, 2),
    "GRU": (4, 2),
    "LSTM": (4, 2),
    "MultiHeadAttention": (4, 2),
    "TransformerBlock": (4, 2),
}
each_model = pytest.mark.parametrize("name", MODELS)


def output(name, model):
    out = model((X > 0).astype(int) if name == "Embedding" else X)
    return out[0] if isinstance(out, tuple) else out


@each_model
def test_float64_input_gives_a_float32_layer(name):
    layer = output(name, getattr(context(), name)(*MODELS[name]))
    assert layer.dtype == layer.predict().dtype == np.float32


@each_model
def test_a_plugin_overrides_it(name):
    class Override:
        def forward(self, x):
            seen.append(self.hp)
            return super().forward(x)

    seen, hp = [], context(type("Plugin", (), {name: Override}))
    found, plain = (output(name, getattr(each, name)(*MODELS[name])) for each in (hp, context()))
    assert seen == [hp]
    assert (found.predict() == plain.predict()).all()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@each_model
def test_a_copy_trains_on_as_the_original_does(name, clone):
    def step(model):
        return np.sum(output(name, model) ** 3).train()

    model = getattr(context(Adam, machine="numpy"), name)(*MODELS[name])
    step(model)
    twin, _ = clone((model, model.hp))
    assert step(twin) == step(model)
    assert_close(everything(twin.hp, twin), everything(model.hp, model), 0)
    assert twin.hp.step == 2
    assert [weight.name for weight in twin.weights().values()] == list(model.weights())
    assert (output(name, twin).predict() == output(name, model).predict()).all()


def test_a_model_prints_its_shapes_and_counts():
    hp = context()
    model = nn.Sequential(hp.Dense(100, 20), nn.relu, hp.Dense(20, 1, bias=False))
    model[2].trainable = False
    heading, *rows = repr(model).splitlines()
    assert heading == "Sequential: 2,040 parameters, 2,020 trainable"
    assert [" ".join(row.split()) for row in rows] == [
        "0.weight float32[100, 20] 2,000",
        "0.bias float32[20] 20",
        "2.weight float32[20, 1] 20 frozen",
    ]


@pytest.mark.parametrize(("shape", "window"), [((100, 300), 1), ((300, 100, 2, 2), 4)])
@pytest.mark.parametrize("law", ["uniform", "normal"])
@pytest.mark.parametrize(("name", "variance"), [("glorot", 0.005), ("he", 0.02), ("lecun", 0.01)])
def test_scaled_initialisers_have_their_variance(name, variance, law, shape, window):
    data = context().weight(shape, getattr(nn.init, f"{name}_{law}")(gain=3)).data
    assert data.var() == pytest.approx(9 * variance / window, rel=0.03)
    assert (abs(data).max() < 2 * data.std()) == (law == "uniform")


@pytest.mark.parametrize(
    ("init", "mean", "variance"),
    [(nn.init.constant(2), 2, 0), (nn.init.uniform(0, 6), 3, 3), (nn.init.normal(1, 2), 1, 4)],
)
def test_plain_initialisers_have_their_moments(init, mean, variance):
    data = context().Dense(200, 200, init=init).weight.data
    assert (data.mean(), data.var()) == pytest.approx((mean, variance), rel=0.03)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (3, 2, 2, 2)])
def test_orthogonal_weights_have_equal_singular_values(shape):
    data = context().weight(shape, nn.init.orthogonal(2)).data
    np.testing.assert_allclose(np.linalg.svdvals(data.reshape(len(data), -1)), [2] * 3, 1e-6)


@pytest.mark.parametrize("name", ["uniform", "normal", "he_normal", "orthogonal"])
def test_initialisers_follow_the_seed(name):
    init = getattr(nn.init, name)()
    first, same, other = (context(seed=seed).weight((3, 3), init).data for seed in (1, 1, 2))
    assert (first == same).all()
    assert (first != other).all()
