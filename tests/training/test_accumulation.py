"""A window of batches makes the update that one large batch would."""

import copy
import itertools

import numpy as np
import pytest

from dlplugins import (
    CompositionError,
    Dataset,
    NonFiniteError,
    State,
    UnsupportedError,
    Weights,
    cond,
    explain,
    load,
    nn,
    operation,
    save,
    scan,
    symbolic,
)
from plugins_contrib import (
    Adam,
    AdamW,
    ClipByGlobalNorm,
    ClipByValue,
    GradientAccumulation,
    LearningRate,
    LoRA,
    ReduceOnPlateau,
    WarmUp,
    WeightAverage,
)
from tests.helpers import batch, classifier, context


def windows_of(steps, *plugins, **options):
    options = {"learning_rate": 1.0, "dtype": np.float64} | options
    return context(
        LearningRate, GradientAccumulation, *plugins, accumulation_steps=steps, **options
    )


def test_batches_count_by_their_labels(machine):
    logits = windows_of(2, machine=machine).NDArrayWeight(np.zeros(2))
    for labels in ([0, -100, -100], [1, 1, 1]):
        nn.cross_entropy(np.broadcast_to(logits, (3, 2)), labels).train()
    assert logits.data == pytest.approx([-0.25, 0.25])


@operation
def own_loss(out, y):
    return np.mean((out[:, 0] - y) ** 2)


def masked(out, y):
    return np.sum(out[:, 0] ** 2 * (y > 0))


def over_time(out):
    return np.stack([out * n for n in range(5)])


LOSSES = {
    "labels": lambda out, y, w: nn.cross_entropy(out, y),
    "class weights": lambda out, y, w: nn.cross_entropy(out, y, [1.0, 5.0, 0.2]),
    "rows": lambda out, y, w: nn.mse_loss(out[:, 0], y / 100),
    "sum": lambda out, y, w: nn.cross_entropy(out, y, reduction="sum"),
    "half a sum": lambda out, y, w: 0.5 * np.sum(out**2) + np.sum(out) / 10,
    "array": lambda out, y, w: out**2,
    "dot": lambda out, y, w: out[:, 0] @ out[:, 1],
    "over its length": lambda out, y, w: np.sum(out**2) / len(y),
    "over a mask": lambda out, y, w: masked(out, y) / np.maximum(np.sum(y > 0), 1e-30),
    "over a counted mask": lambda out, y, w: masked(out, y + 200) / int(np.sum(y > -200)),
    "penalised": lambda out, y, w: nn.cross_entropy(out, y) + 0.1 * np.sum(w**2) + 3,
    "penalised sum": lambda out, y, w: np.sum(out**2) + np.sum(w**2),
    "two means": lambda out, y, w: 2 * (nn.cross_entropy(out, y) - np.mean(out**2) / 4),
    "learnt factor": lambda out, y, w: np.exp(-w[0]) * np.mean(out**2) + w[0],
    "tuple": lambda out, y, w: (nn.cross_entropy(out, y), np.sum(out**2)),
    "a negative share": lambda out, y, w: -1 / len(y) * np.sum(nn.log_softmax(out)),
    "a share of a factor": lambda out, y, w: 0.3 / len(y) * np.sum(out**2),
    "a reciprocal": lambda out, y, w: masked(out, y) * (1 / np.sum(y > -200)),
    "a small factor": lambda out, y, w: 0.125 * np.sum(out**2) / np.sqrt(2),
    "over a mask's mean": lambda out, y, w: np.mean(out[:, 0] * (y + 200)) / np.mean(y + 200),
    "weighted columns": lambda out, y, w: np.mean(out**2, axis=0) @ np.array([1.0, 2.0, 3.0]),
    "a column": lambda out, y, w: np.mean(out[:, :1] ** 2, axis=0),
    "a loop": lambda out, y, w: sum(np.sum(row**2) for row in out) / len(y),
    "stacked": lambda out, y, w: np.stack([nn.cross_entropy(out, y), np.mean(out**2)]).mean(),
    "where": lambda out, y, w: np.where(len(y) > 0, np.sum(out**2) / len(y), 0),
    "a branch": lambda out, y, w: cond(w[0] < 9, lambda: np.mean(out**2), lambda: np.mean(out)),
    "a scan's total": lambda out, y, w: scan(
        lambda s, x: (s + np.mean(x**2), None), 0.0, over_time(out)
    )[0],
    "a scan's stack": lambda out, y, w: scan(lambda s, x: (s, np.mean(x**2)), 0.0, over_time(out))[
        1
    ].sum(),
    "a scan of sums": lambda out, y, w: scan(
        lambda s, x: (s + np.sum(x**2), None), 0.0, over_time(out)
    )[0],
    "a choice": lambda out, y, w: cond(w[0] < 9, lambda x: 2 * x, lambda x: x, np.mean(out**2)),
    "many terms": lambda out, y, w: sum(nn.cross_entropy(out * n, y % 3) for n in range(10)),
    "operation": lambda out, y, w: own_loss(out, y / 100),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_window_equals_a_large_batch_however_the_loss_is_reduced(machine, loss):
    x, y = batch(rows=12)
    y[[0, 1, 2, 5, 9]] = -100
    found = []
    for cuts in ([0, 12], [0, 3, 4, 12]):
        hp = windows_of(
            len(cuts) - 1, machine=machine if len(cuts) > 2 else "numpy", learning_rate=0.01
        )
        model = hp.Dense(4, 3)
        for start, end in [*itertools.pairwise(cuts)] * 2:
            hp.train(loss(model(x[start:end]), y[start:end], model.bias))
        found.append(np.append(model.weight.data, model.bias.data))
    np.testing.assert_allclose(*found, rtol=1e-10)


def test_a_compiled_step_weighs_its_batches_too(machine):
    x, y = batch(rows=12)
    y[:3] = -100
    large, small = (classifier(windows_of(n, machine=machine)) for n in (1, 3))
    step = symbolic(lambda x, y: nn.cross_entropy(small(x), y).train()).compile()
    for _ in range(3):
        nn.cross_entropy(large(x), y).train()
        losses = [step(x[at : at + 4], y[at : at + 4]) for at in (0, 4, 8)]
    np.testing.assert_allclose(small[0].weight.data, large[0].weight.data, rtol=1e-10)
    assert len(set(losses)) == 3
    assert "fused into the step" in explain(nn.cross_entropy(small(x), y))


def test_a_root_of_a_mean_is_refused_unless_a_plain_mean_is_asked_for(machine):
    w = windows_of(2, machine=machine).DoubleWeight(1.0)
    losses = [np.sqrt(np.mean((w * np.array(x)) ** 2)) for x in ([3.0], [1.0, 1.0])]
    with pytest.raises(UnsupportedError, match=r"`sqrt` of a mean.*accumulation_exact=False"):
        losses[0].train()
    w.hp.accumulation_exact = False
    losses[0].train(), losses[1].train()
    assert w.data == -1


def test_fit_applies_the_last_window(machine):
    x, y = batch(rows=9)
    small, large = (classifier(windows_of(n, machine=machine)) for n in (4, 1))
    for model, size in ((small, 3), (large, 9)):
        model[0].hp.Trainer(model, nn.cross_entropy).fit(Dataset(x, y, batch_size=size), 2)
    assert (small[0].hp.step, small[0].hp.update_step) == (6, 2)
    np.testing.assert_allclose(small[0].weight.data, large[0].weight.data, rtol=1e-10)


def test_schedules_count_updates(machine):
    w = windows_of(4, WarmUp, warmup_steps=4, machine=machine).DoubleWeight(0.0)
    seen = [(w.train(), w.data)[1] for _ in range(8)]
    assert seen == [0, 0, 0, -0.25, -0.25, -0.25, -0.25, -0.75]


@pytest.mark.parametrize("order", [1, -1])
def test_other_plugins_see_only_updates_wherever_they_are_listed(machine, order):
    class Counting(Weights):
        seen = State(0)

        def update(self, deltas):
            self.seen += 1
            super().update(deltas)

    plugins = [Counting, ClipByGlobalNorm, GradientAccumulation, WeightAverage][::order]
    options = {"learning_rate": 1.0, "accumulation_steps": 2, "average_decay": 0.5}
    w = context(LearningRate, *plugins, **options, machine=machine).DoubleWeight(0.0)
    for slope in (5.0, -4.0, 8.0, 8.0):
        (slope * w).train()
    assert (w.hp.seen, w.data, w.average) == pytest.approx((2, -1.5, -7 / 6))


def test_models_that_take_turns_each_have_a_window(machine):
    hp = windows_of(2, machine=machine)
    first, second = hp.DoubleWeight(0.0), hp.DoubleWeight(0.0)
    for slope in (1.0, 3.0):
        (slope * (first + second)).train(only=first)
        (slope * 10 * second).train()
    assert (first.data, second.data) == (-2, -20)


class Routed(nn.Model):
    def __init__(self, hp):
        self.trunk, self.heads = hp.Dense(4, 4), [hp.Dense(4, 3), hp.Dense(4, 3)]

    def forward(self, x, head):
        return self.heads[head](self.trunk(x))


@pytest.mark.parametrize("how", ["going on", "loaded", "copied"])
def test_a_weight_that_one_batch_misses_is_updated_with_the_window(machine, tmp_path, how):
    (x, y), large, small = batch(), *(Routed(windows_of(n, machine=machine)) for n in (1, 2))
    nn.cross_entropy(np.concatenate([large(x[:2], 0), large(x[2:], 1)]), y).train()
    nn.cross_entropy(small(x[:2], 0), y[:2]).train()
    original, start = small, small.trunk.weight.data
    if how == "loaded":
        save(tmp_path / "m", small)
        load(tmp_path / "m", small := Routed(windows_of(2, machine=machine, seed=1)))
    small = copy.deepcopy(small) if how == "copied" else small
    nn.cross_entropy(small(x[2:], 1), y[2:]).train()
    for path, weight in large.weights().items():
        np.testing.assert_allclose(small.weights()[path].data, weight.data, rtol=1e-10)
    assert np.array_equal(original.trunk.weight.data, start) == (how != "going on")


def test_a_bad_batch_is_skipped_and_a_window_whose_update_fails_is_dropped(machine):
    hp = context(
        Adam, GradientAccumulation, accumulation_steps=2, learning_rate=1.0, machine=machine
    )
    w = hp.FloatWeight(0.0)
    (w * np.float32(1e22)).train()
    for slope in (np.nan, 1.0):
        assert w.accumulations == 1
        with pytest.raises(NonFiniteError):
            (w * np.float32(slope)).train()
    w.train(), w.train()
    assert w.data == pytest.approx(-1)


@pytest.mark.parametrize(
    "setting",
    [{"clip_norm": 1.0}, {"accumulation_steps": 3}, {"plateau_factor": 0.5}, {"lora_alpha": 1.0}],
)
def test_a_group_refuses_what_it_could_not_honour(machine, setting):
    plugins = (AdamW, ClipByGlobalNorm, ClipByValue, GradientAccumulation, ReduceOnPlateau, LoRA)
    hp = context(*plugins, accumulation_steps=2, clip_value=1.0, machine=machine)
    w = hp.DoubleWeight(0.0)
    with pytest.raises(CompositionError, match=f"`{next(iter(setting))}`.*whole context"):
        hp.group(w, learning_rate=0.5, **setting)
    assert w.group_settings == {}
    hp.group(w, weight_decay=0.1, beta1=0.5, clip_value=2.0, learning_rate_scale=2.0)


def gain_of(hp):
    return hp.gain


def test_a_group_takes_what_an_optimizer_reads_through_helpers(machine):
    class Gained(Weights):
        gain: float = 1.0
        shift: float = 0.0

        def shifted(self, delta):
            return delta + self.shift

        class Optimizer:
            def delta(self):
                return self.hp.shifted(super().delta()) * gain_of(self.hp)

    w = context(Gained, machine=machine).DoubleWeight(0.0)
    w.hp.group(w, gain=3.0, shift=1.0)
    w.train()
    assert w.data == -6


def test_too_many_terms_with_labels_left_out_are_refused(machine):
    x, y = batch(rows=6)
    y[0] = -100
    out = windows_of(2, machine=machine).Dense(4, 3)(x)
    with pytest.raises(UnsupportedError, match="more terms"):
        sum(nn.cross_entropy(out * n, y) for n in range(10)).train()


def test_a_penalty_through_a_fixed_matrix_counts_once(machine):
    (x, y), differences, found = batch(rows=12), np.diff(np.eye(4), axis=0), []
    for size in (12, 4):
        model = windows_of(12 // size, machine=machine).Dense(4, 3)
        for at in range(0, 12, size):
            loss = nn.cross_entropy(model(x[at : at + size]), y[at : at + size])
            (loss + np.sum((differences @ model.weight) ** 2)).train()
        found.append(model.weight.data)
    np.testing.assert_allclose(*found, rtol=1e-10)


def test_finishing_a_window_leaves_a_snapshot_as_it_was(machine):
    (x, y), hp = batch(), windows_of(3, machine=machine)
    model = classifier(hp)
    nn.cross_entropy(model(x), y).train()
    snapshot, before = copy.deepcopy(model), model[0].weight.data
    hp.finish_window()
    assert hp.update_step == 1
    np.testing.assert_array_equal(snapshot[0].weight.data, before)
    assert not np.array_equal(model[0].weight.data, before)
