"""Global arrays are compared on loading, and those that only other methods read are saved."""

import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from dlplugins import ArgumentError, CheckpointError, Dataset, hookimpl, load, nn, save
from plugins_contrib import Adam
from tests.helpers import batch, context
from tests.training.runs import bits, read_file, write_file

X, Y = batch()
HERE = sys.modules[__name__]
P = TABLE = CONFIG = FEATURES = None
CACHE = {}


class Features:
    def __init__(self, array):
        self.array = array

    def of(self, x):
        return x @ self.array


def drawn(seed, shape=(4, 4)):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def draw(array):
    HERE.P, HERE.TABLE = array, {"a": [array]}
    HERE.CONFIG, HERE.FEATURES = SimpleNamespace(p=array), Features(array)


def helper(x):
    return x @ P.T


def cached(x):
    return x @ CACHE.setdefault(4, np.eye(4, dtype="f"))


READERS = {
    "P": helper,
    "TABLE.a.0": lambda x: x @ TABLE["a"][0],
    "CONFIG.p": lambda x: x @ CONFIG.p,
    "FEATURES.array": lambda x: FEATURES.of(x),
}


@pytest.fixture
def path(tmp_path):
    draw(drawn(0))
    return tmp_path / "model"


def reading(hp, reader=helper):
    return nn.Sequential(reader, hp.Dense(4, 3))


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("options", [{}, {"weights_only": True}, {"strict": False}])
def test_another_global_is_refused_by_name(hp, path, name, options):
    model, twin = (reading(hp, READERS[name]) for _ in range(2))
    save(path, model)
    draw(drawn(1))
    before = twin(X).predict()
    with pytest.raises(CheckpointError, match=f"`{name}`.*seed.*keep="):
        load(path, twin, **options)
    assert np.array_equal(twin(X).predict(), before)
    load(path, twin, keep=[name], **options)
    assert np.array_equal(P, drawn(1))
    draw(np.nextafter(drawn(0), np.float32(9)))
    load(path, twin, **options)
    assert np.allclose(twin(X).predict(), model(X).predict())


def test_an_unset_global_is_refused_and_another_shape_is_other_data(hp, path):
    save(path, reading(hp))
    for other in (None, drawn(0, (5, 4))):
        draw(other)
        with pytest.raises(CheckpointError, match="`P`"):
            load(path, reading(hp))
    load(path, reading(hp), strict=False)
    with pytest.raises(ArgumentError, match="`Q`"):
        load(path, reading(hp), keep="Q")


@pytest.mark.parametrize("reader", [cached, lambda x: x * P.shape[1] / len(P)])
def test_a_cache_or_a_shape_is_not_compared(hp, path, reader):
    reading(hp, reader)(X).predict()
    save(path, reading(hp, reader))
    draw(drawn(1))
    CACHE.clear()
    load(path, reading(hp, reader))


def test_a_broadcast_global_is_read_once(hp, path):
    draw(np.broadcast_to(drawn(0, 4), (10**12, 4)))
    save(path, reading(hp))
    draw(np.broadcast_to(drawn(1, 4), (10**12, 4)))
    with pytest.raises(CheckpointError, match="`P`"):
        load(path, reading(hp))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
@pytest.mark.parametrize("order", "CF")
def test_one_element_of_a_huge_global_cannot_hide(hp, path, dtype, order):
    draw(np.array(drawn(0, (300_001, 4)) * 100, dtype, order=order))
    P[5000, 0] = -np.inf if P.dtype.kind == "f" else 0
    save(path, model := reading(hp))
    for at in ((5000, 1), (123_457, 2), (300_000, 3)):
        old, P[at] = P[at], P[at] + 1
        with pytest.raises(CheckpointError, match="`P`"):
            load(path, model)
        P[at] = old
    draw(np.ascontiguousarray(P if dtype == "i4" else np.nextafter(P, P * 2)))
    load(path, model)


def test_one_of_many_global_arrays_cannot_hide(hp, path):
    draw([drawn(seed) for seed in range(600)])
    save(path, model := reading(hp, lambda x: x @ sum(P)))
    P[301][0, 0] += 0.01
    with pytest.raises(CheckpointError, match="`P"):
        load(path, model)


def test_a_file_with_a_samples_sums_is_compared_by_shape(hp, path):
    save(path, reading(hp))
    tensors, record = read_file(path)
    record["globals"]["P"][0][2:] = [3.0, 0.5, -1.5]
    write_file(path, {n: x for n, x in tensors.items() if not n.startswith("@kept")}, record)
    load(path, reading(hp))
    draw(drawn(0, (5, 4)))
    with pytest.raises(CheckpointError, match="`P`"):
        load(path, reading(hp))


def test_a_fit_resumes_on_another_global_when_told_to(machine, path):
    def fit(epochs, **options):
        hp = context(Adam, machine=machine)
        trainer = hp.Trainer(reading(hp), nn.cross_entropy)
        return trainer.fit(Dataset(X, Y), epochs=epochs, checkpoint=path, **options)

    fit(1)
    draw(drawn(1))
    with pytest.raises(CheckpointError, match="`P`"):
        load(path, reading(context(Adam, machine=machine)))
    with pytest.raises(CheckpointError, match="resume=True"):
        fit(2)
    assert len(fit(2, resume=True)["loss"]) == 2


class Coder(nn.Model):
    def __init__(self, hp, seed, rows=4):
        self.dense, self.basis, self.unread = hp.Dense(4, 3), drawn(seed, (rows, 4)), drawn(seed)
        self.scale = drawn(seed, 3)

    def forward(self, x):
        return self.dense(x) * self.scale

    def adapt(self, x):
        self.statistics = {"mean": x.mean(0)}

    def decode(self, x):
        return (x - self.statistics["mean"]) @ self.basis.T

    def project(self, x):
        return x @ P


@pytest.mark.parametrize("weights_only", [False, True])
def test_what_other_methods_read_is_saved(hp, path, weights_only):
    model, twin = (nn.Sequential(Coder(hp, seed)) for seed in (0, 1))
    model[0].adapt(X)
    save(path, model)
    with pytest.raises(CheckpointError, match=r"values of `0\.basis`\."):
        load(path, twin, weights_only=weights_only)
    assert load(path, twin, weights_only=weights_only, replace=["0.basis"]) == ([], [])
    assert np.array_equal(twin[0].decode(X), model[0].decode(X))
    assert np.array_equal(twin[0].unread, drawn(1))


def test_a_model_keeps_its_own_data(hp, path):
    save(path, Coder(hp, 0))
    with pytest.raises(CheckpointError, match=r"`basis`.*keep=.*replace="):
        load(path, longer := Coder(hp, 1, rows=5))
    load(path, longer, keep="basis")
    assert longer.basis.shape == (5, 4)
    load(path, longer, replace="basis")
    assert np.array_equal(longer.basis, drawn(0))
    load(path, twin := Coder(hp, 1), keep=["basis", "scale"])
    assert np.array_equal(twin.basis, drawn(1))
    assert np.array_equal(twin.scale, drawn(1, 3))


def fit_with(model, path, epochs, loss=nn.cross_entropy, **options):
    trainer = model.dense.hp.Trainer(model, loss)
    return trainer.fit(Dataset(X, Y), epochs, checkpoint=path, **options)


@pytest.mark.parametrize(("option", "seed"), [("keep", 1), ("replace", 0)])
def test_a_fit_on_the_same_data_resumes_once_a_side_is_chosen(machine, path, option, seed):
    first, twin = (Coder(context(Adam, machine=machine), 0) for _ in range(2))
    twin.basis = drawn(1)
    history = fit_with(first, path, 1)
    for resume in (None, True):
        with pytest.raises(CheckpointError, match=r"`basis`.*replace=.*keep="):
            fit_with(twin, path, 2, resume=resume)
    assert np.array_equal(twin.basis, drawn(1))
    load(path, twin, **{option: "basis"})
    assert fit_with(twin, path, 2)["loss"][:1] == history["loss"]
    assert np.array_equal(twin.basis, drawn(seed))


def test_what_the_run_changed_is_loaded_by_an_accepted_resume_alone(machine, path):
    class Turning:
        @hookimpl
        def after_epoch(self, trainer):
            trainer.model.basis = trainer.model.basis + 1

    for epochs in (1, 2, 3):
        model = Coder(hp := context(Adam, machine=machine), 0)
        hp.hooks.register(Turning())
        if epochs > 1:
            with pytest.raises(CheckpointError, match="the loss"):
                fit_with(model, path, epochs, lambda p, y: 2 * nn.cross_entropy(p, y))
            assert np.array_equal(model.basis, drawn(0))
        fit_with(model, path, epochs)
        assert np.allclose(model.basis, drawn(0) + epochs)


@pytest.mark.parametrize("options", [{}, {"weights_only": True}, {"strict": False}], ids=str)
def test_other_values_are_refused_until_one_side_is_chosen(hp, path, options):
    save(path, Coder(hp, 0))
    before = bits(twin := Coder(hp, 1))
    with pytest.raises(CheckpointError, match=r"`basis`.*keep=\['basis'\].*replace=\['basis'\]"):
        load(path, twin, **options)
    for names in ({"replace": "P"}, {"replace": "bases"}, {"keep": "basis", "replace": "basis"}):
        with pytest.raises(ArgumentError, match=f"`{names['replace']}`"):
            load(path, twin, **names, **options)
    assert bits(twin) == before
    load(path, twin, keep="basis", **options)
    assert np.array_equal(twin.basis, drawn(1))
    assert np.array_equal(twin.scale, drawn(0, 3))
    load(path, twin, replace="basis", **options)
    assert np.array_equal(twin.basis, drawn(0))


class Holding(nn.Model):
    def __init__(self, hp, held):
        self.dense = hp.Dense(4, 3)
        self.hold(held)

    def forward(self, x):
        return self.dense(x)

    def hold(self, held):
        self.held = held

    def report(self):
        return self.held


LOG = list(drawn(0, 3))
TIMES = 1.7e9 + np.arange(4)


@pytest.mark.parametrize(
    ("saved", "own", "outcome"),
    [
        (X, None, "loaded"),
        (X, 0.5, "loaded"),
        (X, np.zeros((0, 4)), "loaded"),
        ({"mean": X[0], "std": X[1]}, {"mean": np.zeros(4), "std": np.ones(4)}, "loaded"),
        (LOG, [], "loaded"),
        (LOG, LOG[:2], "loaded"),
        (LOG[:2], LOG, "stays"),
        ({"loss": LOG[:2]}, {"loss": LOG}, "stays"),
        (X, np.nextafter(X, np.float32(9)), "stays"),
        (X, X[::-1], "refused"),
        (X, X[:2], "refused"),
        (X, np.ones((2, 4)), "refused"),
        ({"y": Y}, {"y": np.zeros(len(Y) + 1, int)}, "refused"),
        (X, X[::-1].tolist(), "refused"),
        ([X], [X, X + 1], "refused"),
        (LOG, LOG[1:], "refused"),
        (TIMES, TIMES + 1, "refused"),
        (np.array([0, 1, 1]), np.array([1, 0, 1]), "refused"),
    ],
)
def test_what_a_method_assigns_is_loaded_only_if_nothing_is_lost(hp, path, saved, own, outcome):
    save(path, Holding(hp, saved))
    twin = Holding(hp, own)
    with pytest.raises(CheckpointError, match="`held`") if outcome == "refused" else nullcontext():
        load(path, twin)
    np.testing.assert_equal(twin.held, saved if outcome == "loaded" else own)


def test_a_fit_on_new_data_does_not_bring_the_old_back(machine, path):
    def fit(x, **options):
        model = Holding(context(Adam, machine=machine), x)
        trainer = model.dense.hp.Trainer(model, nn.cross_entropy)
        return model, partial(trainer.fit, Dataset(x, Y), 2, checkpoint=path, **options)

    fit(X)[1]()
    model, go_on = fit(X + 1, resume=True)
    with pytest.raises(CheckpointError, match=r"`held`.*replace=.*keep="):
        go_on()
    assert np.array_equal(model.held, X + 1)
    load(path, model, replace=["held"])
    assert go_on().epochs == 2


@pytest.mark.parametrize("other", [drawn(1), drawn(0, (4, 5))])
def test_a_global_of_another_method_is_refused(path, other):
    fit_with(Coder(context(Adam), 0), path, 1)
    draw(other)
    with pytest.raises(CheckpointError, match=r"keep=\['P'\]"):
        load(path, Coder(context(Adam), 0))
    with pytest.raises(CheckpointError, match=r"`P`.*resume=True"):
        fit_with(Coder(context(Adam), 0), path, 2)
    load(path, Coder(context(Adam), 0), keep="P")
    assert fit_with(Coder(context(Adam), 0), path, 2, resume=True).epochs == 2


def test_a_file_without_either_loads(hp, path):
    save(path, Coder(hp, 0))
    tensors, record = read_file(path)
    del record["others"], record["globals"]
    write_file(path, {n: x for n, x in tensors.items() if not n.startswith("@kept")}, record)
    draw(drawn(1))
    assert load(path, Coder(hp, 1)) == ([], [])
