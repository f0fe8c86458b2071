"""`merge()` leaves every output as it was, or refuses."""

import copy

import numpy as np
import pytest

from dlplugins import Models, UnsupportedError, nn
from plugins_contrib import LoRA, Momentum, WeightAverage
from tests.helpers import assert_close, batch, context, everything

X, Y = batch()


@pytest.fixture
def hp(machine):
    return context(Momentum, LoRA, learning_rate=0.1, machine=machine)


def adapted(hp):
    dense = hp.Dense(4, 4)
    dense.lora_up.data = np.arange(16).reshape(4, 4) / 16
    return dense


class Holder(nn.Model):
    def __init__(self, dense, **others):
        self.dense = dense
        for name, other in others.items():
            setattr(self, name, other)

    def forward(self, x):
        return self.dense(x)


class Autoencoder(Holder):
    def forward(self, x):
        return self.dense(x) @ self.dense.weight.T


class Inheriting(Autoencoder):
    def forward(self, x):
        return 2 * super().forward(x)


def decoded(x, layer):
    return x @ layer.weight.T


class Helped(Holder):
    def forward(self, x):
        return self.decode(self.dense(x))

    def decode(self, x):
        return sum(decoded(x, layer) for layer in [self.dense])


class Penalised(Holder):
    def forward(self, x):
        return self.dense(x) + sum(np.sum(w**2) for w in self.weights().values())


class Innocent(Holder):
    def forward(self, x, depth=1):
        x = self.dense(x).reshape(-1, self.dense.weight.shape[1]) @ self.table.weight.T
        return self.forward(x, depth - 1) if depth else x


def tied(dense, other):
    other.weight = dense.weight
    return Holder(dense, other=other)


def closed_over(hp, dense):
    weight = dense.weight
    return nn.Sequential(dense, lambda x: x @ weight)


SHARERS = {
    "Dense.weight": lambda hp, dense: tied(dense, hp.Dense(4, 4)),
    "Embedding.weight": lambda hp, dense: tied(dense, context().Embedding(4, 4)),
    "Holder.kept": lambda hp, dense: Holder(dense, kept={"tied": [dense.weight]}),
    "Holder.decoder": lambda hp, dense: Holder(dense, decoder=dense.weight.T),
    "Sequential.parts": closed_over,
    "Autoencoder.forward": lambda hp, dense: Autoencoder(dense),
    "Inheriting.forward": lambda hp, dense: Inheriting(dense),
    "Penalised.forward": lambda hp, dense: Penalised(dense),
    "Helped.forward": lambda hp, dense: Helped(dense),
}


@pytest.mark.parametrize("user", SHARERS)
def test_a_shared_weight_is_refused_by_name_even_before_any_call(hp, user):
    dense = adapted(hp)
    model = SHARERS[user](hp, dense)
    before = everything(hp, model)
    with pytest.raises(UnsupportedError, match=f"weight`: `{user}` uses that weight"):
        dense.merge()
    assert_close(everything(hp, model), before, 0)


def test_what_does_not_change_is_not_refused(hp):
    dense = adapted(hp)
    dropped = Autoencoder(dense)
    dropped.itself = dropped
    del dropped
    stored = dense(X)
    model = Innocent(dense, table=hp.Embedding(4, 4), stored=stored, all=dense.weights())
    twice = nn.Sequential(dense, lambda x: dense(x), hp.TransformerBlock(4, 2, 4))
    inner = twice[2].expand
    inner.lora_up.data = np.ones((4, 4))
    outputs = [stored, model(X), twice(X[None])]
    before = hp.predict(outputs)
    dense.merge()
    inner.merge()
    assert not dense.lora_up.data.any()
    for found, expected in zip(hp.predict(outputs), before, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


class Normalised(Models):
    class Dense(Models.Dense):
        def forward(self, x):
            return super().forward(x) / np.linalg.norm(self.weight)


def test_a_dense_that_another_plugin_made_nonlinear_is_refused(machine):
    dense = adapted(context(Normalised, LoRA, machine=machine))
    before = dense(X).predict()
    with pytest.raises(UnsupportedError, match="its output would change"):
        dense.merge()
    assert np.array_equal(dense(X).predict(), before)


def test_the_average_of_a_thawed_weight_does_not_lose_the_adapter(machine):
    hp = context(Momentum, LoRA, WeightAverage, learning_rate=0.1, machine=machine)
    dense = adapted(hp)
    dense.trainable = True
    trainer = hp.Trainer(dense, nn.cross_entropy)
    for _ in range(3):
        trainer.step(X, Y)
    before = dense(X).predict()
    dense.merge()
    np.testing.assert_allclose(trainer.predict(X), before, atol=1e-5)


def test_a_copy_is_left_alone_and_momentum_carries_on_as_it_does_there(hp):
    dense = adapted(hp)
    nn.cross_entropy(dense(X), Y).train()
    twin = copy.deepcopy(dense)
    weight, up = twin.weight.data, twin.lora_up.data
    dense.merge()
    assert np.array_equal(twin.weight.data, weight)
    for model in (dense, twin):
        nn.cross_entropy(model(X), Y).train()
    np.testing.assert_allclose(dense.lora_up.data, twin.lora_up.data - up, atol=1e-5)
