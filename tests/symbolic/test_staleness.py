from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from dlplugins import hookimpl, nn, symbolic
from plugins_contrib import Momentum
from tests.helpers import assert_close, batch, context, everything

FACTOR = 2.0
ONE = np.ones(1)


def scaled(x):
    return x * FACTOR


def warmed(function):
    """Compiled, and called until it takes its shortest path."""
    compiled = symbolic(function).compile()
    assert compiled(ONE) == compiled(ONE) == 2
    return compiled


@pytest.mark.parametrize("function", [scaled, lambda x: scaled(x)], ids=["direct", "helper"])
def test_a_global_stays_live(monkeypatch, function):
    f = warmed(function)
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    assert f(ONE) == 3


def test_a_closure_variable_stays_live():
    factor = 2.0
    f = warmed(lambda x: x * factor)
    factor = 3.0
    assert f(ONE) == 3


@pytest.mark.parametrize("make", [lambda: [2.0], lambda: {0: 2.0}, lambda: np.array([2.0])])
def test_an_item_stays_live(make):
    holder = make()
    f = warmed(lambda x: x * holder[0])
    holder[0] = 3.0
    assert f(ONE) == 3


class Defaults:
    factor = 2.0


class Inherited(Defaults):
    pass


@pytest.mark.parametrize(
    "make",
    [lambda: SimpleNamespace(factor=2.0), Defaults, lambda: type("Config", (Inherited,), {})],
    ids=["own", "default", "inherited by a class"],
)
def test_an_attribute_stays_live(make):
    config = make()
    f = warmed(lambda x: x * config.factor)
    config.factor = 3.0
    assert f(ONE) == 3


def test_an_attribute_of_self_stays_live():
    class Scale(Defaults):
        def apply(self, x):
            return x * self.factor

    scale = Scale()
    f = warmed(scale.apply)
    scale.factor = 3.0
    assert f(ONE) == 3


def test_reset_reads_deeper_values_anew():
    deep = SimpleNamespace(a=SimpleNamespace(b=SimpleNamespace(factor=2.0)))
    f = warmed(lambda x: x * deep.a.b.factor)
    deep.a.b.factor = 3.0
    f.reset()
    assert f(ONE) == 3


def test_a_hyperparameter_in_the_body_stays_live(hp):
    w = hp.DoubleWeight(8.0)
    f = warmed(lambda x: w * x * hp.learning_rate)
    hp.learning_rate = 0.5
    assert f(ONE) == 4


class Net(nn.Model):
    def __init__(self, hp):
        self.blocks = [hp.Dense(4, 4)]
        self.head = hp.Dense(4, 3)
        self.activation = nn.tanh
        self.temperature = 1.0

    def forward(self, x):
        for block in self.blocks:
            x = self.activation(block(x))
        return self.head(x) / self.temperature


class Halver:
    def __init__(self, hp):
        self.hp = hp

    @hookimpl
    def after_train(self):
        self.hp.learning_rate /= 2


CHANGES = {
    "number": lambda hp, net: setattr(net, "temperature", 3.0),
    "function": lambda hp, net: setattr(net, "activation", nn.relu),
    "part": lambda hp, net: setattr(net, "head", hp.Dense(4, 3)),
    "appended": lambda hp, net: net.blocks.append(hp.Dense(4, 4)),
    "inner weight": lambda hp, net: setattr(net.head, "bias", hp.NDArrayWeight(np.arange(3.0))),
    "data": lambda hp, net: setattr(net.head.bias, "data", np.arange(3)),
    "state": lambda hp, net: setattr(net.head.bias, "momentum_buffer", np.ones(3, np.float32)),
    "freeze": lambda hp, net: setattr(net.head, "trainable", False),
    "thaw": lambda hp, net: setattr(net, "trainable", True),
    "rate": lambda hp, net: setattr(hp, "learning_rate", 0.5),
    "setting": lambda hp, net: setattr(hp, "nesterov", True),
    "machine": lambda hp, net: setattr(hp, "machine", "numpy"),
    "hook": lambda hp, net: hp.hooks.register(Halver(hp)),
    "new group": lambda hp, net: hp.group(net.head, weight_decay=0.5),
    "changed group": lambda hp, net: hp.group(net.head.bias, learning_rate_scale=3.0),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_compiled_step_follows_a_change_as_the_plain_loop_does(machine, change):
    def run(machine, compiled):
        hp = context(Momentum, learning_rate=0.1, machine=machine)
        net = Net(hp)
        net.blocks[0].bias.trainable = False
        hp.group(net.head.bias, learning_rate_scale=0.5)
        step = symbolic(lambda x, y: nn.cross_entropy(net(x), y).train())
        step = step.compile() if compiled else step
        for seed in range(6):
            if seed == 3:
                change(hp, net)
            step(*batch(seed))
        return everything(hp, net)

    assert_close(run(machine, compiled=True), run("numpy", compiled=False))


@pytest.mark.parametrize("fixed", [False, True])
def test_an_attribute_of_an_argument_stays_live(fixed):
    config = SimpleNamespace(factor=2.0)
    f = symbolic(lambda x, config: x * config.factor)
    f = f.compile(fixed_args={"config": config}) if fixed else partial(f.compile(), config=config)
    assert f(ONE) == 2
    config.factor = 3.0
    assert f(ONE) == 3


def test_a_pandas_column_stays_live():
    column = pd.Series([2.0])
    f = warmed(lambda x: x * column)
    column[0] = 3.0
    assert f(ONE) == 3


def test_a_model_used_through_another_method_stays_live():
    class Inner(nn.Model):
        def __init__(self):
            self.factor = 2.0

        def encode(self, x):
            return x * self.factor

    class Outer(nn.Model):
        def __init__(self):
            self.inner = Inner()

        def forward(self, x):
            return self.inner.encode(x)

    model = Outer()
    f = warmed(lambda x: model(x))
    model.inner.factor = 3.0
    assert f(ONE) == 3


def test_a_model_used_through_its_weights_stays_live(hp):
    model = nn.Sequential(hp.Dense(1, 1, bias=False))
    model[0].weight.data = [[2.0]]
    f = warmed(lambda x: x * sum(weight.sum() for weight in model.weights().values()))
    model[0].weight = hp.NDArrayWeight([[3.0]])
    assert f(ONE) == 3
