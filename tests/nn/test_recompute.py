"""`recompute` changes the memory that a step needs, and nothing else."""

import copy
from functools import partial

import numpy as np
import pytest

from dlplugins import (
    DerivativeError,
    GradientAccumulation,
    cond,
    create_shared_variable,
    grad,
    hessian,
    jvp,
    load,
    nn,
    recompute,
    save,
    scan,
    substitute,
)
from dlplugins.backends.cpu.plan import Plan
from dlplugins.runtime.step import Step
from plugins_contrib import AdamW, WeightAverage
from tests.helpers import batch, context, everything
from tests.onnx.support import Exported
from tests.sizes.support import assert_shared, assert_trees_close, descent


def unchanged(f):
    return f


class Network(nn.Model):
    def __init__(self, hp, wrap):
        self.first, self.wrap = hp.Dense(4, 5), wrap
        self.block = nn.Sequential(hp.Dense(5, 5), hp.BatchNorm(5), nn.tanh, hp.Dropout(0.3))
        self.head = hp.Dense(5, 3)

    def forward(self, x):
        return self.head(self.wrap(self.block)(self.first(x)))


def holding_the_wrapper(hp, wrap):
    block = nn.Sequential(hp.Dense(4, 5), hp.BatchNorm(5), nn.tanh, hp.Dropout(0.3))
    return nn.Sequential(wrap(block), hp.Dense(5, 3))


def with_two_results(hp, wrap):
    block = nn.Sequential(hp.Dense(4, 5), hp.BatchNorm(5), nn.tanh, hp.Dropout(0.3))
    both = wrap(lambda x: (np.sin(y := block(x)), np.cos(y)))
    return nn.Sequential(both, lambda pair: pair[0] * pair[1], hp.Dense(5, 3))


each_model = pytest.mark.parametrize("make", [Network, holding_the_wrapper, with_two_results])


def train(model, steps=3):
    return [nn.cross_entropy(model(x), y).train() for x, y in map(batch, range(steps))]


def outcome(hp, model):
    """Predictions show the running statistics too."""
    return list(everything(hp, model).values()), model(batch()[0]).predict()


def assert_makes_no_difference(results):
    assert_trees_close(results(recompute), results(unchanged))


@each_model
def test_losses_weights_draws_and_statistics(machine, make):
    def results(wrap):
        model = make(hp := descent(machine), wrap)
        return train(model), outcome(hp, model)

    assert_makes_no_difference(results)


def test_running_statistics_move_once_though_it_is_nested(machine):
    hp, (x, _) = descent(machine), batch()
    norm = hp.BatchNorm(4)
    np.sin(recompute(lambda x: np.tanh(recompute(norm)(x)))(x)).sum().train()
    np.testing.assert_allclose(norm.running_mean, 0.1 * x.mean(0), rtol=1e-5)


def test_an_inner_value_that_is_used_outside_too(machine):
    def results(wrap):
        model, taps = holding_the_wrapper(hp := descent(machine), unchanged), []
        tapped = wrap(lambda x: (taps.append(model[0](x)), model[1](taps[0]))[1])
        return (tapped(batch()[0]).sum() + np.sin(taps[0]).sum()).train(), outcome(hp, model)

    assert_makes_no_difference(results)


@pytest.mark.parametrize("used", [[0], [1], [2, 1, 0]], ids=str)
def test_some_of_several_results(machine, used):
    """What serves none of them is not decayed, moved or drawn, and cannot fail."""

    def results(wrap):
        hp = context(AdamW, machine=machine, dtype="float64", epsilon=0.1, weight_decay=0.5)
        heads = (nn.Sequential(hp.Dense(5, 2), hp.BatchNorm(2), hp.Dropout(0.3)) for _ in "ab")
        model = nn.Sequential(holding_the_wrapper(hp, unchanged)[0], *heads)

        def f(x):
            h, other = model[0](x), model[0](-x)
            last, all_ = scan(lambda c, v: (np.sin(c + v), c), h[0], h)
            return (
                model[1](all_) * other[:, :2],
                model[2](other) * h[:, :2],
                last,
                h[h.argmax() + 99],
            )

        made = wrap(f)(batch()[0])
        loss = sum(np.sin(made[at]).sum() for at in used).train()
        return loss, [w.data for w in model.weights().values()], hp.predict(f(batch()[0])[:3])

    assert_makes_no_difference(results)


def test_plugins_hear_once_of_statistics_in_shared_variables():
    class Normalised(nn.Model):
        def __init__(self, hp):
            self.dense = hp.Dense(4, 2)
            self.running = [create_shared_variable(np.ones(2)) for _ in range(2)]

        def forward(self, x):
            return nn.batch_norm(self.dense(x), *self.running)

    def results(wrap):
        hp, heard = descent("numpy", WeightAverage), []
        hp.Statistic.update_statistic = lambda self, name, observed, _: heard.append(observed)
        np.sin(wrap(model := Normalised(hp))(batch()[0])).sum().train()
        assert len(heard) == 2
        return heard, [each.get_value() for each in model.running]

    assert_makes_no_difference(results)


@pytest.mark.parametrize("wrap", [unchanged, recompute])
def test_a_substituted_copy_is_another_call(wrap):
    hp, (x, _) = descent("numpy"), batch()
    norm, given = hp.BatchNorm(4), hp.constant(x)
    out = wrap(norm)(given)
    np.sin(out + substitute(out, {given: 2 * x})).sum().train()
    np.testing.assert_allclose(norm.running_mean, (0.09 + 0.2) * x.mean(0), rtol=1e-5)


def with_taps(wrap):
    """A cost, its weight, and values from within two blocks, of which one is nested."""
    w, taps = descent("numpy").NDArrayWeight([0.5, -1.0]), []

    def block(x):
        taps.append(x * w)
        taps.append(share := nn.sigmoid(taps[-1]))
        taps.append(np.log(share) * x)
        return taps[-1]

    return (wrap(block)(wrap(wrap(block))(w)) * taps[0]).sum(), w, taps


BY_INNER_VALUES = {
    "each": lambda cost, w, taps: [grad(cost, tap) for tap in taps],
    "jvp": lambda cost, w, taps: jvp(cost, [w, taps[3]], [1.0, 2.0]),
    "hessian": lambda cost, w, taps: hessian(cost, [w, taps[0], taps[3]]),
    "substitute": lambda cost, w, taps: substitute(cost, {taps[0]: np.ones(2)}),
}


@pytest.mark.parametrize("use", BY_INNER_VALUES)
def test_derivatives_by_inner_values(use):
    def results(wrap):
        cost, w, taps = with_taps(wrap)
        return w.hp.predict(BY_INNER_VALUES[use](cost, w, taps))

    assert_makes_no_difference(results)


def test_a_derivative_that_was_recomputed_has_none_by_an_inner_value():
    cost, w, taps = with_taps(recompute)
    with pytest.raises(DerivativeError, match=r"within `recompute`.*`wrt` of that first"):
        grad(grad(cost, w).sum(), taps[0])


def test_checkpoints_fit_with_it_and_without():
    paths = (holding_the_wrapper(descent("numpy"), x).weights() for x in (recompute, unchanged))
    assert list(next(paths)) == list(next(paths))


def test_as_a_decorator_of_forward():
    class Decorated(Network):
        @recompute
        def forward(self, x):
            return super().forward(x)

    found, expected = (train(kind(descent("numpy"), unchanged)) for kind in (Decorated, Network))
    assert_trees_close(found, expected)


USES = {
    "grad": lambda f, x, w: grad(f(x).sum(), [x, w]),
    "second derivatives": lambda f, x, w: grad((grad(f(x).sum(), x) ** 2).sum(), [x, w]),
    "jvp": lambda f, x, w: [jvp(f(x), [x, w], [np.cos(x), np.sin(w)])],
    "jvp of grad": lambda f, x, w: [jvp(grad(f(x).sum(), w), w, np.sin(w))],
    "scan": lambda f, x, w: grad(scan(lambda c, v: (f(c + v), None), x[0], x)[0].sum(), [x, w]),
    "cond": lambda f, x, w: grad(
        sum(cond(s * x.sum() > 0, f, np.sin, x).sum() for s in (1, -1)), w
    ),
}


@pytest.mark.parametrize("use", USES)
def test_derivatives_and_control_flow(machine, use):
    def results(wrap, machine):
        hp, rng = descent(machine), np.random.default_rng(0)
        x, w = (hp.NDArrayWeight(rng.normal(size=shape)) for shape in [(5, 3), (3, 3)])
        return hp.predict(USES[use](wrap(lambda x: np.sin(np.tanh(x @ w) @ w)), x, w))

    assert_trees_close(results(recompute, machine), results(unchanged, "numpy"))


def test_draws_within_a_scan_and_a_scan_within_it(machine):
    def results(wrap):
        w = descent(machine).NDArrayWeight(np.linspace(-1, 1, 9))
        turn = wrap(lambda c, x: (np.tanh(nn.dropout(c * w + x, 0.4)), None))
        whole = wrap(lambda start: scan(turn, start, np.arange(4.0))[0])
        return [whole(w).sum().train() for _ in range(2)], w.data

    assert_makes_no_difference(results)


def test_it_gives_trees_integers_and_what_it_was_given(machine):
    def results(wrap):
        w = descent(machine).NDArrayWeight([0.5, -1.0])
        made = wrap(lambda x, n: {"y": np.sin(x) * n, "best": x.argmax(), "x": x, "n": n})(w, n=3)
        assert made["x"] is w
        return (made["y"] * made["n"] * made["x"]).sum().train(aux=made["best"]), w.data

    assert_makes_no_difference(results)


@pytest.mark.parametrize("has_penalty", [False, True])
def test_on_each_of_24_blocks_it_cuts_memory_to_a_quarter(has_penalty):
    def nbytes(wrap):
        hp = descent("numpy", dtype="float32")
        x = hp.constant(np.zeros((1024, 32), np.float32))
        for _ in range(24):
            block = nn.Sequential(hp.Dense(32, 256, False), nn.tanh, hp.Dense(256, 32, False))
            change, penalty = wrap(lambda x, f=block: (y := f(x), (y * y).mean()))(x)
            x = x + change + penalty if has_penalty else x + change
        step = Step(hp, (x * x).mean())
        traced = step.job.trace(step.body, step.computation.arguments).traced
        return Plan(traced.program, cells=traced.cells).memory.arena_bytes

    assert nbytes(recompute) < nbytes(unchanged) / (3.5 if has_penalty else 4)


def test_sizes_that_vary():
    def build(hp):
        model = Network(hp, recompute)
        return lambda rng, _, rows: np.sin(model(rng.normal(size=(rows, 4)))).mean().train()

    assert_shared(build)


@each_model
@pytest.mark.parametrize("steps", [1, 2], ids=["plain", "accumulated"])
def test_fit(make, steps):
    def results(wrap):
        hp = descent("numpy", GradientAccumulation, accumulation_steps=steps)
        batches = [batch(seed, rows) for seed, rows in enumerate([6, 6, 6, 3])]
        hp.Trainer(model := make(hp, wrap), nn.cross_entropy).fit(batches, 2, progress=False)
        return outcome(hp, model)

    assert_makes_no_difference(results)


LOSSES = {
    "mean": lambda wrap, f, y: wrap(lambda: nn.cross_entropy(f(), y))(),
    "sum": lambda wrap, f, y: wrap(lambda: nn.cross_entropy(f(), y, reduction="sum"))(),
    "a mean and a sum": lambda wrap, f, y: sum(
        wrap(lambda: ((z := f()).mean(), np.sin(z).sum()))()
    ),
    "rows over a count": lambda wrap, f, y: wrap(lambda: np.sin(f()) / len(y))().sum(),
    "a sum and a tally": lambda wrap, f, y: np.divide(*wrap(lambda: tallied(f(), y))()),
}


def tallied(z, y):
    mask = z.hp.constant(y > 0)
    return (np.sin(z[:, 0]) * mask).sum(), mask.sum()


@pytest.mark.parametrize("loss", LOSSES)
def test_accumulation_weighs_a_loss_that_is_made_within_it(loss):
    def results(wrap):
        hp = descent("numpy", GradientAccumulation, accumulation_steps=2)
        model = holding_the_wrapper(hp, unchanged)
        for x, y in (batch(0, 7), batch(1, 4)):
            LOSSES[loss](wrap, partial(model, x), y).train()
        return outcome(hp, model)

    assert_makes_no_difference(results)


@each_model
def test_onnx_export(make, tmp_path):
    model, (x, _) = make(descent("numpy", dtype="float32"), recompute), batch()
    train(model)
    Exported(model, x, tmp_path).check(x[:4])


@each_model
def test_a_loaded_model_goes_on_alike(make, tmp_path):
    model, other = (make(descent("numpy", seed=seed), recompute) for seed in (0, 1))
    train(model)
    save(tmp_path / "model", model)
    load(tmp_path / "model", other)
    assert_trees_close(train(other), train(model))


@each_model
def test_a_deep_copy_has_weights_of_its_own(make):
    model, (x, _) = make(descent("numpy"), recompute), batch()
    twin, before = copy.deepcopy(model), model(x).predict()
    np.testing.assert_array_equal(twin(x).predict(), before)
    train(twin)
    np.testing.assert_array_equal(model(x).predict(), before)
    assert twin.weights().keys() == model.weights().keys()
    assert not np.array_equal(twin(x).predict(), before)
