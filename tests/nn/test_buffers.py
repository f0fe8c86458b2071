"""The plain arrays that a model computes with are saved and copied, wherever it keeps them."""

import copy
from functools import cached_property, partial

import numpy as np
import pytest

from dlplugins import CheckpointError, Dataset, State, Weights, load, nn, save, symbolic
from plugins_contrib import Adam, EarlyStopping
from tests.helpers import batch, context

X, Y = batch()


class Holding(nn.Model):
    def __init__(self, hp, scale):
        self.scale, self.dense = scale, hp.Dense(4, 3)

    def scaled(self, x):
        return x * self.scale

    def forward(self, x):
        return self.dense(self.scaled(x))


class InTuple(Holding):
    def __init__(self, hp, scale):
        self.statistics, self.dense = (scale, scale.mean()), hp.Dense(4, 3)

    def scaled(self, x):
        scale, mean = self.statistics
        return x * scale - mean


class ThroughSuper(Holding):
    def scaled(self, x):
        return 2 * super().scaled(x)


def scaled_by(model, x):
    return x * model.scale


class ThroughHelper(Holding):
    def forward(self, x):
        return self.dense(scaled_by(self, x))


class ThroughParent(nn.Model):
    def __init__(self, hp, scale):
        self.inner, self.head = Holding(hp, scale), hp.Dense(4, 3)
        self.inner.other = scale + 1

    def forward(self, x):
        return self.head(x * self.inner.other)


class Scaler:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, x):
        return x * self.scale


def masked(hp, scale):
    dense = hp.Dense(4, 3)
    dense.mask = scale[:, None]
    return nn.Sequential(lambda x: x @ (dense.weight * dense.mask))


def in_class(hp, array):
    class InClass(Holding):
        scale = array

        def __init__(self):
            self.dense = hp.Dense(4, 3)

    return InClass()


MODELS = {
    "class": in_class,
    **{each.__name__: each for each in (InTuple, ThroughSuper, ThroughHelper, ThroughParent)},
    "closure": lambda hp, scale: nn.Sequential(lambda x: x * scale, hp.Dense(4, 3)),
    "default": lambda hp, scale: nn.Sequential(lambda x, k=scale: x * k, hp.Dense(4, 3)),
    "keyword": lambda hp, scale: nn.Sequential(lambda x, *, k=scale: x * k, hp.Dense(4, 3)),
    "partial": lambda hp, scale: nn.Sequential(partial(np.multiply, scale), hp.Dense(4, 3)),
    "object": lambda hp, scale: nn.Sequential(Scaler(scale), hp.Dense(4, 3)),
    "attached": masked,
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_they_are_loaded_into_a_copy_and_not_into_its_original(machine, build, tmp_path):
    saved, other = (build(context(machine=machine), np.arange(4.0) + n) for n in (1, 5))
    before, twin = other(X).predict(), copy.deepcopy(other)
    save(tmp_path / "model", saved)
    load(tmp_path / "model", twin)
    np.testing.assert_array_equal(twin(X).predict(), saved(X).predict())
    np.testing.assert_array_equal(other(X).predict(), before)
    assert not np.allclose(before, saved(X).predict())


def test_a_stored_activation_does_not_own_what_came_before_it(machine):
    class Keeping(Holding):
        def forward(self, x):
            self.kept = self.dense(x)
            return self.kept

    hp = context(machine=machine)
    first, second = hp.Dense(4, 4), Keeping(hp, 1.0)
    second(first(X))
    second.trainable = False
    assert list(second.weights()) == ["dense.weight", "dense.bias"]
    assert first.trainable


def with_backbone(hp, number):
    model = nn.Sequential(hp.Dense(4, 4), hp.Dense(4, 3))
    model[0].weight.data, model[0].trainable = np.full((4, 4), number), False
    return model


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda hp, number: Holding(hp, np.full(4, number)), "`scale`"),
        (lambda hp, n: nn.Sequential(hp.BatchNorm(4, momentum=n), hp.Dense(4, 3)), "momentum"),
        (with_backbone, "`0.weight`"),
    ],
)
def test_a_run_with_other_fixed_parts_is_not_resumed(machine, build, name, tmp_path):
    def fit(number, epochs):
        hp = context(Adam, machine=machine)
        trainer = hp.Trainer(build(hp, number), nn.cross_entropy)
        return trainer.fit(Dataset(X, Y), epochs=epochs, checkpoint=tmp_path / "run")

    first = fit(0.1, 1)
    with pytest.raises(CheckpointError, match=name):
        fit(0.9, 2)
    assert fit(0.1, 2)["loss"][:1] == first["loss"]


def test_what_forward_fills_is_no_constant(machine, tmp_path):
    def build():
        masks, log, table = {}, [], None

        def masked(x):
            nonlocal table
            table = np.ones(4) if table is None else table
            log.append(np.float32(len(x)))
            return x * masks.setdefault(len(x), np.ones(x.shape)) * table

        return nn.Sequential(masked, context(machine=machine, seed=None).Dense(4, 3))

    used, fresh = build(), build()
    expected = used(X).predict()
    save(tmp_path / "model", used)
    load(tmp_path / "model", fresh, weights_only=True)
    np.testing.assert_array_equal(fresh(X).predict(), expected)


def test_loading_leaves_a_dict_that_others_hold(machine, tmp_path):
    class Configured(Holding):
        def scaled(self, x):
            return x * self.scale["x"]

    given, hp = {"x": np.ones(4)}, context(machine=machine)
    save(tmp_path / "model", Configured(hp, {"x": np.full(4, 2.0)}))
    load(tmp_path / "model", model := Configured(hp, given))
    assert (model.scale["x"][0], given["x"][0]) == (2, 1)


def test_state_that_was_unused_starts_from_the_loaded_weight(machine, tmp_path):
    class Anchored(Weights):
        class Weight(Weights.Weight):
            anchor = State(lambda weight: weight.data)

    model = context(Anchored, machine=machine).Dense(4, 3)
    saved = model.weight.data
    save(tmp_path / "model", model)
    model.weight.data = model.weight.anchor + 1
    load(tmp_path / "model", model)
    np.testing.assert_array_equal(model.weight.anchor, saved)


def recursive(scale):
    def power(x, n=2):
        return power(x * scale, n - 1) if n else x

    return power


def in_method(scale):
    class Scaling:
        def apply(self, x):
            return x * scale

    return Scaling().apply


SHARED = {
    "closure": lambda scale: lambda x: x * scale,
    "default": lambda scale: lambda x, k=scale: x * k,
    "partial": lambda scale: partial(np.multiply, scale),
    "partial's keyword": lambda scale: partial(lambda x, k: x * k, k=scale),
    "tuple": lambda scale: (lambda pair: lambda x: x * pair[0] + pair[1])((scale, scale + 1)),
    "nested": lambda scale: (lambda fs: lambda x: fs[0](x) + scale)([lambda x: x * scale]),
    "recursive": recursive,
    "method": in_method,
}


@pytest.mark.parametrize("make", SHARED.values(), ids=SHARED)
def test_loading_leaves_a_function_that_others_hold(hp, make, tmp_path):
    saved, function = nn.Sequential(make(np.arange(4.0)), hp.Dense(4, 3)), make(np.full(4, 7.0))
    loaded, other = (nn.Sequential(function, hp.Dense(4, 3)) for _ in range(2))
    compiled = symbolic(lambda x: loaded(x)).compile()
    before, alone, _ = other(X).predict(), function(X), compiled(X)
    save(tmp_path / "model", saved)
    for _ in range(2):
        assert load(tmp_path / "model", loaded) == ([], [])
    np.testing.assert_array_equal(loaded(X).predict(), saved(X).predict())
    np.testing.assert_allclose(compiled(X), saved(X).predict(), atol=1e-5)
    np.testing.assert_array_equal(other(X).predict(), before)
    np.testing.assert_array_equal(function(X), alone)


def test_a_variable_that_a_class_shares_is_loaded_only_into_its_one_model(hp, tmp_path):
    def kind(scale):
        class Closing(nn.Model):
            def __init__(self):
                self.dense = hp.Dense(4, 3)

            def forward(self, x):
                return self.dense(x * scale)

        return Closing

    saved, loaded = kind(np.arange(4.0))(), kind(np.ones(4))()
    other, before = type(loaded)(), loaded(X).predict()
    save(tmp_path / "model", saved)
    with pytest.raises(CheckpointError, match="`scale` would also change another Closing"):
        load(tmp_path / "model", loaded)
    np.testing.assert_array_equal(loaded(X).predict(), before)
    del other
    load(tmp_path / "model", loaded)
    np.testing.assert_array_equal(loaded(X).predict(), saved(X).predict())


class Lazy(nn.Model):
    table, is_ready = None, False

    def __init__(self, hp):
        self.hp, self.tables, self.dense = hp, {}, hp.Dense(4, 3)

    def draw(self):
        return np.random.default_rng().normal(size=(4, 4))

    def forward(self, x):
        return self.dense(x @ self.projection())


class IfNone(Lazy):
    def projection(self):
        if self.table is None:
            self.table = self.draw()
        return self.table


class IfAbsent(Lazy):
    def projection(self):
        if not hasattr(self, "drawn"):
            self.drawn = self.draw(), self.draw().mean()
        return self.drawn[0] + self.drawn[1]


class Flagged(Lazy):
    def projection(self):
        if not self.is_ready:
            self.table, self.is_ready = self.hp.constant(self.draw()) / 2, True
        return self.table


class ByShape(Lazy):
    def projection(self):
        return self.tables.setdefault((4, 4), self.draw())


class Cached(Lazy):
    def __init__(self, hp):
        super().__init__(hp)
        self.offset = self.draw()

    @cached_property
    def drawn(self):
        return self.draw() + self.offset

    def projection(self):
        return self.drawn


def in_a_closure(hp):
    table = None

    def project(x):
        nonlocal table
        table = np.random.default_rng().normal(size=(4, 4)) if table is None else table
        return x @ table

    return nn.Sequential(project, hp.Dense(4, 3))


LAZY = [IfNone, IfAbsent, Flagged, ByShape, Cached, in_a_closure]


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("build", LAZY)
def test_what_the_first_call_draws_is_saved(hp, build, is_used, tmp_path):
    saved, loaded = build(hp), build(hp)
    expected = saved(X).predict()
    if is_used:
        loaded(X)
    save(tmp_path / "model", saved)
    assert load(tmp_path / "model", loaded, weights_only=is_used) == ([], [])
    np.testing.assert_array_equal(loaded(X).predict(), expected)


@pytest.mark.parametrize("build", [IfNone, Cached, in_a_closure])
def test_a_fit_resumes_with_what_it_drew(machine, build, tmp_path):
    def fit(epochs):
        hp = context(Adam, EarlyStopping, machine=machine)
        model = build(hp)
        model.offset = np.zeros((4, 4))
        hp.Trainer(model, nn.cross_entropy).fit(Dataset(X, Y), epochs, checkpoint=tmp_path / "run")
        return model(X).predict()

    np.testing.assert_array_equal(fit(2), fit(2))


def test_a_cache_of_the_old_weights_goes_with_them(hp, tmp_path):
    class Caching(nn.Model):
        def __init__(self):
            self.dense = hp.Dense(4, 3)

        @cached_property
        def signs(self):
            return np.sign(self.dense.weight.data)

        def forward(self, x):
            return self.dense(x) + x @ self.signs

    saved, loaded = Caching(), Caching()
    save(tmp_path / "model", saved)
    loaded(X)
    load(tmp_path / "model", loaded)
    np.testing.assert_array_equal(loaded(X).predict(), saved(X).predict())


def test_a_drawn_variable_that_two_models_share_is_loaded_into_one(hp, tmp_path):
    saved, loaded = in_a_closure(hp), in_a_closure(hp)
    other = nn.Sequential(loaded[0], hp.Dense(4, 3))
    expected, before = saved(X).predict(), other(X).predict()
    save(tmp_path / "model", saved)
    load(tmp_path / "model", loaded)
    np.testing.assert_array_equal(loaded(X).predict(), expected)
    np.testing.assert_array_equal(other(X).predict(), before)
