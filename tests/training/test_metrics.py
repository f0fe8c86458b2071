import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from dlplugins import DataError, Dataset, mean_over_rows, nn
from plugins_contrib import LearningRate
from tests.helpers import context

LABELS = np.array([0] * 6 + [1] * 2)
PERFECT = np.eye(2)[LABELS]


def f1(output, target):
    return f1_score(target, output.argmax(-1), zero_division=0)


def passing(machine, loss, metrics=(), head=lambda x: x, plugins=()):
    """A trainer whose model gives `head` of its input, and never learns."""
    hp = context(LearningRate, *plugins, learning_rate=0.0, machine=machine)
    one = hp.DoubleWeight(1.0)
    model = nn.Sequential(lambda x: head(one * x))
    model.one = one
    return hp.Trainer(model, loss, metrics)


def everywhere(trainer, data, name):
    history = trainer.fit(data, validation=data, progress=False)
    return [history[name][0], history[f"val_{name}"][0], trainer.evaluate(data)[name]]


def ragged(rows, padding=False):
    rng = np.random.default_rng(0)
    batches = [(rng.normal(size=(rows, n, 3)), rng.integers(0, 3, (rows, n))) for n in (2, 7, 4)]
    for _, labels in batches if padding else ():
        labels[0, -1] = -100
    return batches


def test_a_metric_is_of_the_whole_set(machine):
    metrics = {"f1": f1, "auc": lambda output, y: roc_auc_score(y, output[:, 1])}
    trainer, data = (
        passing(machine, nn.cross_entropy, metrics),
        Dataset(PERFECT, LABELS, batch_size=2),
    )
    assert everywhere(trainer, data, "f1") == everywhere(trainer, data, "auc") == [1, 1, 1]
    assert type(trainer.step(PERFECT, LABELS)["f1"]) is float


@pytest.mark.parametrize(
    ("packed", "unpacked"),
    [
        (lambda y: {"gain": 2, "y": y}, lambda target: target["y"] * (target["gain"] - 1)),
        (lambda y: [y, y, y], lambda target: target[0]),
        (np.ndarray.tolist, np.array),
        (lambda y: pd.DataFrame({"y": y}), lambda target: target["y"].to_numpy()),
        (lambda y: [str(n) for n in y], lambda target: np.array(list(map(int, target)))),
    ],
)
def test_trees_of_outputs_and_targets_are_joined(machine, packed, unpacked):
    metrics = {
        "f1": lambda output, target: f1(output["pair"][0], unpacked(target)),
        "scalar": lambda output, target: output["mean"],
    }
    trainer = passing(
        machine,
        lambda output, target: nn.cross_entropy(output["pair"][0], unpacked(target)),
        metrics,
        lambda x: {"pair": (x, None), "mean": x[:, 1].mean()},
    )
    data = [(PERFECT[rows], packed(LABELS[rows])) for rows in (slice(6), slice(6, 8))]
    assert everywhere(trainer, data, "f1") == [1, 1, 1]
    assert everywhere(trainer, data, "scalar") == [0.25] * 3


def test_a_loader_may_reuse_its_arrays(machine):
    class Reusing:
        def __iter__(self):
            labels = np.zeros(2, int)
            for x, labels[:] in Dataset(PERFECT, LABELS, batch_size=2):
                yield x, labels

    assert everywhere(passing(machine, nn.cross_entropy, [f1]), Reusing(), "f1") == [1, 1, 1]


def hits(output, labels):
    return np.mean((output.argmax(-1) == labels)[labels != -100])


@pytest.mark.parametrize(("rows", "padding"), [(1, False), (3, False), (3, True)])
@pytest.mark.parametrize(
    "metric",
    [
        hits,
        nn.accuracy,
        nn.cross_entropy,
        partial(nn.cross_entropy, weight=[1, 5, 0.2]),
        partial(nn.cross_entropy, reduction="sum"),
        lambda output, y: f1_score(y[y >= 0], output.argmax(-1)[y >= 0], average="macro"),
    ],
)
def test_ragged_batches_count_by_their_tokens(machine, metric, rows, padding):
    data = ragged(rows, padding)
    x = np.concatenate([x.reshape(-1, 3) for x, _ in data])
    y = np.concatenate([y.ravel() for _, y in data])
    found = everywhere(passing(machine, nn.cross_entropy, {"m": metric}), data, "m")
    assert found == pytest.approx([float(metric(x, y))] * 3)


def test_ragged_metrics_of_whole_sequences_are_right_or_refused(machine):
    def shifted(output, y):
        return hits(output[:, :-1], y[:, 1:])

    def last(output, y):
        return np.mean(output[:, -1, 0])

    def spread(output, y):
        return np.std(output[:, -1, 0])

    data = ragged(3, padding=True)
    found = passing(machine, nn.cross_entropy, [shifted, last]).evaluate(data)
    counts = [np.sum(y[:, 1:] >= 0) for _, y in data]
    assert found["shifted"] == pytest.approx(
        np.average([shifted(*b) for b in data], weights=counts)
    )
    assert found["last"] == pytest.approx(np.mean([last(*b) for b in data]))
    with pytest.raises(DataError, match=r"`spread`.*mean_over_rows"):
        passing(machine, nn.cross_entropy, [spread]).evaluate(data)


@pytest.mark.parametrize(
    "loss",
    [
        nn.mse_loss,
        partial(nn.l1_loss, reduction="sum"),
        lambda output, y: np.sum((output - y) ** 2) / 2,
        lambda output, y: np.sum((output - y) ** 2) / len(y),
        lambda output, y: np.sum(np.mean(abs(output - y), axis=0)),
    ],
)
@pytest.mark.parametrize("size", [1, 3])
def test_a_loss_does_not_depend_on_the_batch_size(machine, loss, size):
    x, y = np.random.default_rng(0).normal(size=(2, 8, 3))
    x[:size] = y[:size]
    found = everywhere(passing(machine, loss), Dataset(x, y, batch_size=size), "loss")
    assert found == pytest.approx([float(loss(x, y))] * 3)


def test_a_mean_over_elements_weighs_ragged_batches_by_them(machine):
    data = [(np.ones((2, 1)), np.zeros((2, 1))), (np.zeros((2, 3)), np.zeros((2, 3)))]
    found = passing(machine, nn.mse_loss, [nn.l1_loss]).evaluate(data)
    assert found == {"loss": 0.25, "l1_loss": 0.25}


@pytest.mark.parametrize("metric", [nn.accuracy, mean_over_rows(hits)])
def test_means_keep_no_outputs(machine, metric):
    x, y = np.random.default_rng(0).normal(size=(8000, 500)), np.arange(8000) % 500
    trainer, data = passing(machine, nn.cross_entropy, [metric]), Dataset(x, y, batch_size=20)
    trainer.evaluate(data)
    tracemalloc.start()
    try:
        found = trainer.evaluate(data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found[metric.__name__] == pytest.approx(hits(x, y))
    assert peak < x.nbytes / 2


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda found: {name: float(value) for name, value in found.items()}, 1),
        (lambda found: found | {"f1": 100 * found["f1"]}, 100),
        (lambda found: found | {"seen": found["f1"] > 0.5 and len(f"{found['f1']:.2f}")}, 1),
    ],
)
def test_an_override_of_step_passes_a_metric_on(machine, change, expected):
    class Changing:
        class Trainer:
            def step(self, *batch):
                return change(super().step(*batch))

    trainer = passing(machine, nn.cross_entropy, [f1], plugins=[Changing])
    assert trainer.fit(Dataset(PERFECT, LABELS, batch_size=2))["f1"] == [expected]


def test_a_step_of_ones_own_gets_whole_metrics_from_the_trainers(machine):
    trainer = passing(machine, nn.cross_entropy, [f1])
    trainer.step = lambda x, y: {name: metric(x, y) for name, metric in trainer.metrics.items()}
    assert trainer.fit(Dataset(PERFECT, LABELS, batch_size=2)) == {"f1": [1]}
