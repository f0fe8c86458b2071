"""Whatever a model's `forward` uses is its own: to list, save, copy and train."""

import copy
import functools
import pickle
import sys
from collections import UserDict, deque
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from dlplugins import (
    CheckpointError,
    Dataset,
    UnsupportedError,
    create_shared_variable,
    load,
    nn,
    save,
    symbolic,
)
from plugins_contrib import Adam, ClipByGlobalNorm, LearningRate, WarmUp
from tests.helpers import batch, context

X, Y = batch()
GLOBAL = None


class Holder:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return self.inner(x)

    def apply(self, x):
        return self.inner(x)


def apply(inner, x):
    return inner(x)


def through(holder, pick):
    class Through(nn.Model):
        def __init__(self):
            self.holder = holder

        def forward(self, x):
            return pick(self.holder)(x)

    return Through()


def decorated(inner):
    @functools.wraps(apply)
    def wrapper(x):
        return apply(inner, x)

    return wrapper


HELD = {
    "closure": lambda inner: lambda x: inner(x),
    "default": lambda inner: lambda x, f=inner: f(x),
    "keyword default": lambda inner: lambda x, *, f=inner: f(x),
    "closure of a closure": lambda inner: (lambda f: lambda x: f(x))(lambda x: inner(x)),
    "closure over a list": lambda inner: (lambda fs: lambda x: fs[0](x))([inner]),
    "comprehension": lambda inner: lambda x: sum(inner(x) for _ in range(2)),
    "decorated": decorated,
    "partial": lambda inner: functools.partial(apply, inner),
    "callable object": Holder,
    "bound method": lambda inner: Holder(inner).apply,
    "bound forward": lambda inner: inner.forward,
    "symbolic": lambda inner: symbolic(lambda x: inner(x)),
    "namespace": lambda inner: through(SimpleNamespace(f=inner), lambda held: held.f),
    "deque": lambda inner: through(deque([inner]), lambda held: held[0]),
    "user dict": lambda inner: through(UserDict(f=inner), lambda held: held["f"]),
}
each_way = pytest.mark.parametrize("hold", HELD.values(), ids=HELD)


def build(hp, hold):
    inner = nn.Sequential(hp.Dense(4, 4), hp.BatchNorm(4))
    return nn.Sequential(hold(inner), hp.Dense(4, 3)), inner


def train(model, steps=3):
    return [nn.cross_entropy(model(X), Y).train() for _ in range(steps)]


@each_way
def test_a_model_saves_whatever_it_holds_however_it_holds_it(machine, tmp_path, hold):
    model, inner = build(context(Adam, learning_rate=0.1, machine=machine), hold)
    assert set(inner.weights().values()) < set(model.weights().values())
    train(model)
    save(tmp_path / "m", model)
    twin, _ = build(context(Adam, learning_rate=0.1, machine=machine, seed=1), hold)
    assert load(tmp_path / "m", twin) == ([], [])
    assert np.array_equal(twin(X).predict(), model(X).predict())
    assert train(twin) == train(model)


@each_way
def test_a_copy_has_its_own(hp, hold):
    model, _ = build(hp, hold)
    twin, before = copy.deepcopy(model), model(X).predict()
    losses = train(twin)
    assert np.array_equal(model(X).predict(), before)
    assert train(model) == losses


def test_a_recurrent_model_in_a_lambda_is_saved(machine, tmp_path):
    def made(seed):
        hp = context(Adam, learning_rate=0.05, machine=machine, seed=seed)
        gru = hp.GRU(1, 8)
        return hp, nn.Sequential(lambda x: gru(x)[0][:, -1], hp.Dense(8, 2))

    x = np.random.default_rng(0).normal(size=(64, 3, 1))
    y = (x[:, 0, 0] > 0).astype(int)
    hp, model = made(0)
    hp.Trainer(model, nn.cross_entropy).fit(Dataset(x, y), 30)
    save(tmp_path / "m", model)
    load(tmp_path / "m", twin := made(1)[1])
    assert nn.accuracy(twin(x), y).predict() == nn.accuracy(model(x), y).predict() > 0.9


class OfGlobal(nn.Model):
    def forward(self, x):
        return GLOBAL(x)


class OfModule(nn.Model):
    def forward(self, x):
        return self.helper(x)

    def helper(self, x):
        return THIS.GLOBAL(x)


THIS = SimpleNamespace()


@pytest.mark.parametrize("kind", [OfGlobal, OfModule, lambda: nn.Sequential(lambda x: GLOBAL(x))])
def test_a_global_is_saved_and_cannot_be_copied(hp, tmp_path, monkeypatch, kind):
    def rebuilt():
        monkeypatch.setitem(globals(), "GLOBAL", hp.Dense(4, 3))
        monkeypatch.setattr(THIS, "GLOBAL", GLOBAL, raising=False)
        return kind()

    model = rebuilt()
    expected = model(X).predict()
    save(tmp_path / "m", model)
    load(tmp_path / "m", twin := rebuilt())
    assert np.array_equal(twin(X).predict(), expected)
    with pytest.raises(UnsupportedError, match="would share"):
        copy.deepcopy(twin)


def test_a_class_attribute_is_listed(hp):
    class Shared(nn.Model):
        table = hp.NDArrayWeight(np.ones(4))

        def forward(self, x):
            return x * self.table

    assert list(Shared().weights()) == ["table"]


def test_what_only_a_call_shows_is_trained_and_frozen_but_not_saved(hp, tmp_path):
    hidden = hp.Dense(4, 3)
    model = through({hidden}, lambda held: next(iter(held)))
    train(model, 1)
    model.trainable = False
    assert not hidden.trainable
    for refused in (lambda: save(tmp_path / "m", model), lambda: copy.deepcopy(model)):
        with pytest.raises((CheckpointError, UnsupportedError), match=r"the weight.*attribute"):
            refused()
    model.kept = hidden
    save(tmp_path / "m", model)


def test_what_a_call_is_given_is_not_the_models(hp):
    class Applies(nn.Model):
        def forward(self, x, other, scale):
            return other(x) * scale

    model = Applies()
    model(hp.Dense(4, 4)(X), hp.Dense(4, 3), hp.DoubleWeight(2.0))
    assert model.weights() == {}


def test_a_lambda_owns_only_what_it_reaches_of_its_parent(hp):
    class Parent(nn.Model):
        def __init__(self):
            self.first, self.second, self.gain = hp.Dense(4, 4), hp.Dense(4, 3), 2.0
            self.stem = nn.Sequential(lambda x: self.first(x) * self.gain, self.squash)

        def squash(self, x):
            return np.tanh(x)

        def forward(self, x):
            return self.second(self.stem(x))

    model = Parent()
    model.stem.trainable = False
    assert (model.first.trainable, model.second.trainable) == (False, True)
    twin = copy.deepcopy(model)
    twin.gain = 0.0
    assert not twin.stem(X).predict().any()
    assert model.stem(X).predict().any()


class Projected(nn.Model):
    def __init__(self, hp, keep):
        self.projection, self.head = keep(hp, hp.rng.normal(size=(4, 4))), hp.Dense(4, 3)
        self.unused = np.zeros(1000)

    def forward(self, x):
        self.seen = self.head(x @ self.projection)
        return self.seen


KEPT = {
    "constant": lambda hp, array: hp.constant(array),
    "layer": lambda hp, array: np.tanh(hp.constant(array)).T,
    "array": lambda hp, array: array,
    "variable": lambda hp, array: create_shared_variable(array),
}


@pytest.mark.parametrize("keep", KEPT.values(), ids=KEPT)
def test_a_constant_is_saved(machine, tmp_path, keep):
    model, twin = (Projected(context(Adam, machine=machine, seed=seed), keep) for seed in (0, 1))
    compiled = symbolic(lambda x: twin(x)).compile()
    compiled(X), compiled(X), model(X[:2])
    save(tmp_path / "m", model)
    assert (tmp_path / "m").stat().st_size < 8000
    assert load(tmp_path / "m", twin) == ([], [])
    assert np.array_equal(twin(X).predict(), model(X).predict())
    np.testing.assert_allclose(compiled(X), model(X).predict(), atol=1e-6)


def test_a_dict_of_weights_needs_no_constants_and_another_shape_can_be_kept(hp, tmp_path):
    model, twin = (Projected(hp, KEPT["array"]) for _ in range(2))
    assert load({path: w.data for path, w in model.weights().items()}, twin) == ([], [])
    save(tmp_path / "m", model)
    twin.projection = np.ones((7, 4))
    with pytest.raises(CheckpointError, match=r"`projection` has the shape \(4, 4\)"):
        load(tmp_path / "m", twin)
    assert load(tmp_path / "m", twin, strict=False) == ([], ["projection"])
    twin.projection = None
    load(tmp_path / "m", twin)
    assert np.array_equal(twin.projection, model.projection)


def test_copied_blocks_stay_in_their_context(machine):
    hp = context(LearningRate, ClipByGlobalNorm, learning_rate=1.0, machine=machine)
    block = hp.Dense(4, 4)
    model = nn.Sequential(*[copy.deepcopy(block) for _ in range(4)])

    def step():
        before = [w.data for w in model.weights().values()]
        np.sum(1000 * model(X) ** 2).train()
        changes = [w.data - old for w, old in zip(model.weights().values(), before, strict=True)]
        return np.sqrt(sum(np.sum(change**2) for change in changes))

    assert step() == pytest.approx(1, abs=1e-4)
    hp.learning_rate = 0.0
    assert step() == 0


@pytest.mark.parametrize("order", [1, -1])
def test_a_context_that_is_copied_too_takes_the_copies(hp, order):
    model = Projected(hp, KEPT["constant"])
    model.hp = hp
    twin, new = copy.deepcopy((model, hp)[::order])[::order]
    assert new is not hp
    assert twin.hp is twin.head.hp is twin.head.weight.hp is twin.projection.hp is new
    new.learning_rate = 0.0
    assert len(set(train(twin))) == 1 < len(set(train(model)))


class Compiling(nn.Model):
    def __init__(self, hp, by_lambda):
        self.dense = hp.Dense(4, 3)
        self.run = (symbolic(lambda x: self.dense(x)) if by_lambda else self.body).compile()

    @symbolic
    def body(self, x):
        return self.dense(x)


@pytest.mark.parametrize("how", ["method", "lambda", "pickle"])
def test_a_copys_compiled_method_uses_its_own_weights(hp, how):
    model = Compiling(hp, how == "lambda")
    expected = [model.run(X) for _ in range(3)][-1]
    twin = pickle.loads(pickle.dumps(model)) if how == "pickle" else copy.deepcopy(model)
    twin.dense.weight.data, twin.dense.bias.data = np.zeros((4, 3)), np.zeros(3)
    assert not twin.run(X).any()
    assert np.array_equal(model.run(X), expected)


def test_assigning_attributes_takes_linear_work(machine):
    def calls(count):
        hp, model, counted = context(machine=machine), nn.Model(), []
        layers = [hp.Dense(1, 1) for _ in range(count)]
        sys.setprofile(lambda *event: counted.append(None))
        try:
            for number, layer in enumerate(layers):
                setattr(model, f"layer{number}", layer)
        finally:
            sys.setprofile(None)
        assert layers[-1].bias.name == f"layer{count - 1}.bias"
        return len(counted)

    assert calls(1000) < 11 * calls(100)


class Switching(nn.Model):
    """With a stray in place of its own weight, it builds the same operations."""

    def __init__(self, hp):
        self.own, self.hidden = hp.NDArrayWeight(np.ones((4, 3))), {hp.NDArrayWeight(np.eye(4, 3))}

    def forward(self, x, strays=False):
        return x @ (next(iter(self.hidden)) if strays else self.own), None


USES = {
    "train": lambda model, strays: nn.cross_entropy(model(X, strays)[0], Y).train(),
    "predict": lambda model, strays: nn.cross_entropy(model(X, strays)[0], Y).predict(),
    "among others": lambda model, strays: np.sum(model(X, strays)[0] * model(X)[0]).train(),
    "compiled": lambda model, strays: symbolic(lambda x: model(x, strays)[0]).compile()(X),
}


@pytest.mark.parametrize("later", [0, 3])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_stray_of_any_one_call_is_refused(hp, tmp_path, use, later):
    model = Switching(hp)
    for _ in range(9):
        use(model, False)
    save(tmp_path / "m", model)
    for strays in [True, *[False] * later]:
        use(model, strays)
    with pytest.raises(CheckpointError, match=r"the weight.*attribute"):
        save(tmp_path / "m", model)


def test_a_step_that_repeats_walks_no_call_again(hp):
    model = Switching(hp)
    for _ in range(16):
        USES["train"](model, False)
    with mock.patch("dlplugins.nn.strays.flatten", side_effect=AssertionError):
        for _ in range(15):
            USES["train"](model, False)


def test_a_result_is_pickled_without_the_model_that_returned_it(hp):
    model = nn.Sequential(lambda x: x, hp.Dense(4, 3))
    result = [model(X) for _ in range(3)][-1]
    assert np.array_equal(pickle.loads(pickle.dumps(result)).predict(), result.predict())


def warming(machine):
    return context(Adam, WarmUp, learning_rate=0.1, warmup_steps=10, machine=machine)


def dropping(hp):
    return nn.Sequential(hp.Dense(4, 4), hp.BatchNorm(4), hp.Dropout(0.3), hp.Dense(4, 3))


@pytest.mark.parametrize(("saved_at", "loaded_at"), [(2, 5), (5, 0), (3, 3)])
def test_loading_into_a_copy_leaves_the_originals_schedule(machine, tmp_path, saved_at, loaded_at):
    saved, model, undisturbed = (dropping(warming(machine)) for _ in range(3))
    train(saved, saved_at), train(model, loaded_at), train(undisturbed, loaded_at)
    save(tmp_path / "m", saved)
    twin, hp = copy.deepcopy(model), model[0].hp
    trainer = hp.Trainer(twin, nn.cross_entropy)
    with pytest.raises(CheckpointError):
        load(tmp_path / "m", wrong := copy.deepcopy(model[0]))
    load(tmp_path / "m", twin)
    assert wrong.hp is hp
    assert (hp.step, twin[0].hp.step, trainer.hp) == (loaded_at, saved_at, twin[0].hp)
    assert (twin[0].hp is hp) == (saved_at == loaded_at)
    assert train(model) == train(undisturbed)
    if saved_at != loaded_at:
        assert train(twin) == train(saved)
        trainer.fit([(X, Y)])
        assert hp.step == loaded_at + 3


def test_a_copy_that_is_part_of_a_model_stays_with_it(machine, tmp_path):
    hp = warming(machine)
    block = hp.Dense(4, 4)
    save(tmp_path / "block", block)
    start, stack = block.weight.data, nn.Sequential(copy.deepcopy(block), copy.deepcopy(block))
    train(stack, 2)
    save(tmp_path / "stack", stack)
    train(stack, 2)
    load(tmp_path / "block", stack[0])
    assert np.array_equal(stack[0].weight.data, start)
    assert (stack[0].hp, hp.step) == (hp, 4)
    load(tmp_path / "stack", stack)
    assert (stack[0].hp, hp.step) == (hp, 2)
