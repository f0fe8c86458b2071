"""What each rank runs: `python -m tests.parallel.job FOLDER SCENARIO...`."""

import itertools
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from dlplugins import (
    BoundsError,
    DataError,
    Dataset,
    NonFiniteError,
    RankError,
    UnsupportedError,
    hookimpl,
    nn,
    recompute,
    symbolic,
)
from plugins_contrib import (
    Adam,
    ClipByGlobalNorm,
    DataParallel,
    Dumping,
    EarlyStopping,
    GradientAccumulation,
    Langevin,
    Momentum,
    SharpnessAware,
)
from tests.helpers import assert_close, batch, classifier, context, everything
from tests.training.texts import TAGS, Tagger, dropping, texts


def alike_on_all_ranks(value):
    from mpi4py import MPI

    first, *others = MPI.COMM_WORLD.allgather(value)
    for other in others:
        np.testing.assert_equal(other, first)


def fitted(hp, x, y, loss=nn.cross_entropy, model=None, epochs=3, **options):
    model = model or classifier(hp)
    trainer = hp.Trainer(model, loss, metrics=[nn.accuracy])
    data, validation = (
        Dataset(x, y, batch_size=8, shuffle=True),
        Dataset(*batch(1, 11), batch_size=4),
    )
    history = trainer.fit(data, epochs, validation, progress=False, **options)
    return everything(hp, model) | history


def matches_one_process(folder):
    """The last batch has 5 rows, and then 1. Only rank 0 has the seed of the single process."""
    rank = context(DataParallel).rank
    for plugins, rows, machine in [
        ((Adam,), 21, "native"),
        ((Adam, ClipByGlobalNorm, SharpnessAware), 17, "numpy"),
    ]:
        options = {"machine": machine, "dtype": np.float64, "learning_rate": 0.05}
        found = fitted(context(DataParallel, *plugins, **options, seed=rank), *batch(rows=rows))
        assert_close(found, fitted(context(*plugins, **options), *batch(rows=rows)), 1e-10)
        alike_on_all_ranks(found)


def pads_and_transforms_as_one_process(folder):
    def fit(epochs, name, *plugins):
        options = {"machine": "numpy", "dtype": np.float64, "accumulation_steps": 2}
        hp = context(Adam, GradientAccumulation, *plugins, **options)
        trainer = hp.Trainer(Tagger(hp), nn.cross_entropy, [nn.accuracy])
        data = texts(TAGS, transform=dropping(0.3))
        history = trainer.fit(data, epochs, data, name and folder / name, progress=False)
        return everything(hp, trainer.model) | history

    whole = fit(2, "ragged", DataParallel)
    assert_close(whole, fit(2, None), 1e-10)
    fit(1, "ragged halves", DataParallel)
    np.testing.assert_equal(fit(2, "ragged halves", DataParallel), whole)


def weighs_by_the_labels_that_count(folder):
    x, y = batch(rows=21)
    y[[0, 1, 2, 5, 9, 11]] = -100
    for weight in (None, [1.0, 5.0, 0.2]):

        def loss(logits, target, weight=weight):
            return nn.cross_entropy(logits, target, weight) + np.mean(logits**2) / 10

        options = {"machine": "numpy", "dtype": np.float64}
        found, expected = (
            fitted(context(Adam, *plugins, **options), x, y, loss)
            for plugins in ([DataParallel], [])
        )
        assert_close(found, expected, 1e-10)


def adds_up_sums_and_windows(folder):
    """The last batch has 1 row, which every rank computes whole."""
    x, y = batch(rows=25)
    y[[0, 1, 2, 5, 9, 11]] = -100
    losses = [
        partial(nn.cross_entropy, reduction="sum"),
        lambda out, y: np.sum(out**2) / 10 + nn.cross_entropy(out, y),
        lambda out, y: np.sum(out[:, 0] ** 2 * (y >= 0)) / np.maximum(np.sum(y >= 0), 1),
    ]
    machines = "numpy", "native"
    for loss, windows, machine in itertools.product(losses, ([], [GradientAccumulation]), machines):
        options = {"machine": machine, "dtype": np.float64, "learning_rate": 0.01}
        options |= {"accumulation_steps": 3} if windows else {}
        found, expected = (
            fitted(context(Momentum, *plugins, *windows, **options), x, y, loss)
            for plugins in ([DataParallel], [])
        )
        assert_close(found, expected, 1e-10)
    with pytest.raises(UnsupportedError, match="`sqrt` of a mean"):
        fitted(context(Adam, DataParallel), x, y, lambda out, y: np.sqrt(np.mean(out**2)))


TEMPERATURE, SHARE, GAINS = 3.0, 4.0, np.array([0.5, 2.0, 4.0])


def tells_counts_from_constants(folder):
    """Each rank has 4 rows, and then one has 2 and the other 3."""
    x, y = batch(rows=21)
    losses = [
        lambda out, y: np.sum(out**2) / TEMPERATURE,
        lambda out, y: np.linalg.norm(out) ** 2 / 10,
        lambda out, y: np.mean(out**2) * len(y) / 10,
        lambda out, y: sum(np.mean(row**2) for row in out) / len(y),
        lambda out, y: np.sum(out**2, axis=0).mean(),
        lambda out, y: np.sum(out**2 * GAINS) / GAINS.sum(),
        lambda out, y: nn.cross_entropy(out, y, reduction="sum") / (y >= 0).sum(),
    ]
    options = {"machine": "numpy", "dtype": np.float64, "learning_rate": 0.01}
    for loss in losses:
        found, expected = (
            fitted(context(Momentum, *plugins, **options), x, y, loss)
            for plugins in ([DataParallel], [])
        )
        assert_close(found, expected, 1e-10)
    with pytest.raises(UnsupportedError, match="compares its rows"):
        fitted(context(Adam, DataParallel), x, y, lambda out, y: np.var(out))
    with pytest.raises(UnsupportedError, match="either a count"):
        fitted(context(Adam, DataParallel), x, y, lambda out, y: np.sum(out**2) / SHARE)
    whole, hp = 2 * SHARE, context(Adam, GradientAccumulation, DataParallel, accumulation_steps=2)
    with pytest.raises(UnsupportedError, match="either a count"):
        fitted(hp, x, y, lambda out, y: np.sum(out**2) / whole)
    hp = context(Adam, DataParallel)
    hidden = 100.0 + hp.rank
    with pytest.raises(UnsupportedError, match="either a count"):
        (np.sum(classifier(hp)(x)) / hidden).train()


def refuses_pairs_that_it_would_split(folder):
    x, y = batch(rows=16)

    def contrastive(out, y):
        return nn.cross_entropy(out @ out.T, np.arange(len(y)))

    def distances(out, y):
        return np.mean((out[:, None] - out[None]) ** 2)

    for loss, machine in itertools.product((contrastive, distances), ("numpy", "native")):
        with pytest.raises(UnsupportedError, match=r"pairs its rows.*without `hp.shard`"):
            fitted(context(Adam, DataParallel, machine=machine), x, y, loss)

        hp, halves = context(Adam, DataParallel, machine=machine), np.split(x, 2)
        found = loss(classifier(hp)(halves[hp.rank]), y[:8]).train()
        expected = [loss(classifier(context(Adam))(half), y[:8]).predict() for half in halves]
        assert np.isclose(found, np.mean(expected))

    def against_prototypes(hp):
        """Which are as many as a rank's rows."""
        model, rows = classifier(hp), hp.shard(x, y) if hasattr(hp, "shard") else (x, y)
        nn.cross_entropy(model(rows[0]) @ model(x[::2]).T, rows[1]).train()
        return [weight.data for weight in model.weights().values()]

    both = (context(Momentum, *more, learning_rate=0.1) for more in ([DataParallel], []))
    for found, expected in zip(*map(against_prototypes, both), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


class Checkpointed(nn.Model):
    def __init__(self, hp):
        self.block = nn.Sequential(hp.Dense(4, 5), hp.BatchNorm(5), nn.tanh)
        self.head = hp.Dense(5, 3)

    def forward(self, x):
        return self.head(recompute(self.block)(x))


def normalises_by_the_rows_of_all_ranks(folder):
    """Some ranks have no label that counts."""
    x, y = batch(rows=21)
    y[np.arange(21) % 4 > 0] = -100

    def normalising(hp):
        last = hp.BatchNorm(3, momentum=None)
        return nn.Sequential(hp.BatchNorm(4), hp.Dense(4, 3), nn.batch_norm, nn.tanh, last)

    for make, machine, plugins in [
        (normalising, "numpy", [SharpnessAware]),
        (Checkpointed, "native", []),
    ]:
        found = []
        for own in ([DataParallel], []):
            options = {"machine": machine, "dtype": np.float64, "learning_rate": 0.05}
            hp = context(Momentum, *plugins, *own, **options)
            model, batches = make(hp), [(x[:9], y[:9]), (x[9:18], y[9:18])]
            history = hp.Trainer(model, nn.cross_entropy).fit(batches, 2, progress=False)
            found.append(everything(hp, model) | history | {"inference": model(x).predict()})
        assert_close(*found, 1e-9)


MEETINGS = [
    lambda x: x - x.mean(0),
    lambda x: nn.softmax(x, 0),
    lambda x: np.cumsum(x, 0),
    lambda x: x + np.roll(x, 1, 0),
    lambda x: x - x[0],
    lambda x: x @ (x.T @ x),
]


def refuses_rows_that_meet(folder):
    hp, (x, y) = context(Adam, DataParallel, machine="numpy"), batch(rows=12)
    first, last = hp.Dense(4, 4), hp.Dense(4, 3)
    for meet in MEETINGS:
        inputs, labels = hp.shard(x, y)
        with pytest.raises(UnsupportedError, match=r"depend on the others.*without `hp.shard`"):
            nn.cross_entropy(last(meet(first(inputs))), labels).train()
        with pytest.raises(UnsupportedError, match="from the other rows"):  # In plain NumPy.
            fitted(hp, x, y, model=nn.Sequential(meet, last))
    step = symbolic(lambda x, y: nn.cross_entropy(last(nn.softmax(first(x), 0)), y).train())
    with pytest.raises(UnsupportedError, match="depend on the others"):
        step.compile()(*hp.shard(x, y))
    with pytest.raises(UnsupportedError, match="from the other rows"):
        fitted(hp, x, y, lambda out, y: np.mean(out[:, 0] * (y - y.mean())))
    assert hp.step == 0


class Attending(nn.Model):
    """All that it pools lies within a row."""

    def __init__(self, hp):
        self.embed, self.places = hp.Dense(1, 6), hp.Embedding(4, 6)
        self.attend, self.gru = hp.MultiHeadAttention(6, 2), hp.GRU(6, 3)

    def forward(self, x):
        places = self.places(np.arange(4))
        tokens = self.embed((x - x.mean(1, keepdims=True))[..., None]) + places - places.mean(0)
        return self.gru(np.cumsum(nn.softmax(self.attend(tokens), 1), 1))[1][-1]


def takes_what_meets_within_a_row(folder):
    options = {"machine": "numpy", "dtype": np.float64, "learning_rate": 0.05}
    both = (context(Momentum, *plugins, **options) for plugins in ([DataParallel], []))
    assert_close(*(fitted(hp, *batch(rows=8), model=Attending(hp), epochs=1) for hp in both), 1e-10)


def measures_the_whole_set(folder):
    x, y = batch(rows=21)
    metrics = {
        "spread": lambda output, target: np.std(output[np.arange(len(target)), target]),
        "ordered": lambda output, target: output[:, 0] @ np.arange(len(target)),
        "summed": partial(nn.cross_entropy, reduction="sum"),
    }
    found = []
    for plugins in ([DataParallel], []):
        hp = context(Adam, EarlyStopping, *plugins, machine="numpy", dtype=np.float64)
        trainer = hp.Trainer(classifier(hp), nn.cross_entropy, metrics)
        data = Dataset(x, y, batch_size=5)
        found.append(trainer.fit(data, 2, data, progress=False))
    assert_close(*found, 1e-10)
    assert found[0]["val_spread"][-1] == pytest.approx(metrics["spread"](trainer.predict(x), y))


class Featured(nn.Model):
    def __init__(self, hp, features):
        self.head, self.features = hp.Dense(4, 3), features

    def forward(self, given):
        return self.head(self.features(given))


def shares_out_data_as_users_hold_it(folder):
    x, y = batch(rows=7)
    words = ["ab", "cc", "dab", "a", "bb", "cd", "abcdabc"]
    for given, features in [
        (pd.DataFrame(x, columns=list("abcd"), index=x[:, 0]), lambda t: t[list("dcba")]),
        (words, lambda texts: np.array([[*map(text.count, "abcd")] for text in texts])),
        (tuple(words), lambda texts: np.array([[len(text)] * 4 for text in texts])),
        (sparse.csr_array(x), lambda table: table.toarray()),
        ([x[:n] for n in range(1, 8)], lambda rows: np.stack([row.mean(0) for row in rows])),
        ({"pair": [x, x], "gain": 2}, lambda tree: sum(tree["pair"]) * tree["gain"]),
    ]:
        found = []
        for plugins in ([DataParallel], []):
            hp = context(Adam, *plugins, machine="numpy", dtype=np.float64)
            model = Featured(hp, features)
            hp.Trainer(model, nn.cross_entropy).fit([(given, y)], 2, progress=False)
            found.append(everything(hp, model))
        assert_close(*found, 1e-10)
    with pytest.raises(DataError, match="either way"):
        context(DataParallel).shard(list(x[:4]), y[:4])


def averages_whichever_context_has_the_loss(folder):
    found, (x, y) = [], batch(rows=7)
    for plugins in ([DataParallel], []):
        first, second = (context(Adam, *own, dtype=np.float64) for own in ([], plugins))
        model = nn.Sequential(first.Dense(4, 5), nn.tanh, second.Dense(5, 3))
        for _ in range(2):
            inputs, labels = second.shard(x, y) if plugins else (x, y)
            nn.cross_entropy(model(inputs), labels).train()
        model[0].trainable = False
        second.Trainer(model, nn.cross_entropy).fit([(x, y)], 2, progress=False)
        model[0].trainable = True
        rows = slice(3 * second.rank, 3 * second.rank + 3) if plugins else slice(6)
        nn.cross_entropy(model(x[rows]), y[rows]).train()  # Equal shares, unlike those of the fit.
        found.append(everything(second, model))
    assert_close(*found, 1e-10)


def notices_ranks_that_have_drifted_apart(folder):
    hp = context(Adam, DataParallel, machine="numpy")
    w, large = hp.NDArrayWeight(np.ones(9), name="w", trainable=False), hp.DoubleWeight(1e6)
    np.sum(w * large).train()
    table = hp.NDArrayWeight(np.ones((100, 50)), name="table")
    np.sum(table).train()
    for place in [(0, 1), (37, 11), (99, 48)]:
        before, changed = table.data, table.data.copy()
        changed[place] += hp.rank
        table.data = changed
        with pytest.raises(RankError, match="different values of `table`"):
            np.sum(table).train()
        table.data = before
    table.data = np.nextafter(before, hp.rank)  # As another processor may round.
    np.sum(table).train()
    w.data = w.data * hp.rank
    with pytest.raises(RankError, match="different values of `w`"):
        np.sum(w * large).train()
    hp.step += hp.rank
    with pytest.raises(RankError, match="Rank 0 is at step 3, but rank 1 is at 4"):
        np.sum(w).train()
    with pytest.raises(DataError, match="different batches"):
        hp.shard(*batch(seed=hp.rank))
    with pytest.raises(DataError, match="different batches"):
        hp.shard(np.array(["a", "b"])[batch(seed=hp.rank)[1] % 2])


def serves_plain_and_compiled_loops(folder):
    alone = context(Adam, dtype=np.float64)
    hp = context(Adam, DataParallel, dtype=np.float64)
    hp.seed = hp.rank
    model, reference = classifier(hp), classifier(alone)
    model[0].trainable = reference[0].trainable = False

    def step(x, y):
        return nn.cross_entropy(model(x), y).train()

    for seed, way in enumerate([step, step, *[symbolic(step).compile()] * 2]):
        x, y = batch(seed, rows=7)
        expected = nn.cross_entropy(reference(x), y).train()
        assert way(*hp.shard(x.tolist(), y)) == pytest.approx(expected, rel=1e-12)
    assert_close(everything(hp, model), everything(alone, reference), 1e-10)


def noisy(hp):
    return nn.Sequential(hp.Dense(4, 16), hp.BatchNorm(16), hp.Dropout(0.5), hp.Dense(16, 3))


def noisy_fit(path, epochs):
    hp = context(Adam, Langevin, DataParallel, temperature=1e-4, machine="numpy")
    model = noisy(hp)
    found = fitted(hp, *batch(rows=19), model=model, epochs=epochs, checkpoint=path)
    return found | {"mean": model[1].running_mean}


def starts_a_run(folder):
    """Only rank 0's folder exists, as on machines that share no disk."""
    hp = context(DataParallel)
    noisy_fit(folder / str(hp.rank) / "run.safetensors", epochs=2)


def resumes(folder):
    own = folder / str(context(DataParallel).rank)
    found = noisy_fit(own / "run.safetensors", epochs=4)
    np.testing.assert_equal(found, noisy_fit(own / "whole.safetensors", epochs=4))
    alike_on_all_ranks(found)


def draws_masks_of_its_own(folder):
    hp = context(Adam, DataParallel, machine="numpy")
    w = hp.NDArrayWeight(np.ones(200))
    _, deltas = hp.deltas(np.sum(nn.dropout(w, 0.5)), [w])
    assert set(deltas[w]) == {0, 1, 2}


def dumps_once(folder):
    hp = context(Adam, Dumping, DataParallel, dumping_path_prefix=folder / "dumps", machine="numpy")
    hp.DoubleWeight(1.0, name="w").train()
    alike_on_all_ranks(hp.step)  # Waits for the other.
    assert [path.name for path in (folder / "dumps").iterdir()] == ["w-000001.npy"]


def stops_together(folder):
    hp = context(Adam, DataParallel, machine="numpy")

    class Impatient:
        @hookimpl
        def after_epoch(self, trainer):
            if hp.rank == 1:
                trainer.stop()

    hp.hooks.register(Impatient())
    assert len(fitted(hp, *batch())["loss"]) == 1


def survives_a_bad_batch_on_one_rank(folder):
    hp = context(Adam, DataParallel, machine="numpy")
    _survives(hp, classifier(hp))
    for machine in ("numpy", "native", ("native", "numpy")[hp.rank]):
        hp.machine = machine
        _survives(hp, Checkpointed(hp))  # It fails between two exchanges of moments.


def _survives(hp, model):
    x, y = batch()

    def step(x, y):
        x, y = hp.shard(x, y)
        nn.cross_entropy(model(x), y).train()

    step(x, y)
    before = everything(hp, model)
    with pytest.raises(BoundsError if hp.rank == 1 else RankError, match="label"):
        step(x, [*y[:-1], 7])
    with pytest.raises(NonFiniteError):
        step(np.vstack([x[:-1], [np.nan] * 4]), y)
    np.testing.assert_equal(everything(hp, model), before)
    step(x, y)
    alike_on_all_ranks(everything(hp, model))


def refuses_what_differs(folder):
    hp = context(Adam, DataParallel, machine="numpy")
    with pytest.raises(DataError, match="different batches"):
        fitted(hp, *batch(seed=hp.rank))
    heads = [hp.DoubleWeight(1.0, name=name) for name in ("left", "right")]
    with pytest.raises(RankError, match="different weights, such as `left`"):
        heads[hp.rank].train()
    with pytest.raises(DataError, match=r"one number of rows, not \[5, 6\]"):
        hp.shard(np.ones(5), np.ones(6))
    (folder / "file").touch()
    with pytest.raises(OSError if hp.is_leader else RankError):
        fitted(hp, *batch(), checkpoint=folder / "file" / "run.safetensors")


def _trains_until(fault):
    hp = context(Adam, DataParallel, machine="numpy")
    w = hp.DoubleWeight(1.0)
    w.train()
    if hp.rank == 1:
        fault()
    return w


def raises(folder):
    _trains_until(lambda: 1 / 0)
    time.sleep(600)


def raises_before_any_context(folder):
    from mpi4py import MPI

    assert MPI.COMM_WORLD.rank == 0, "no data"


def exits(folder):
    _trains_until(sys.exit).train()


def is_killed(folder):
    _trains_until(lambda: os.kill(os.getpid(), signal.SIGKILL)).train()


if __name__ == "__main__":
    for scenario in sys.argv[2:]:
        globals()[scenario](Path(sys.argv[1]))
        if context(DataParallel).is_leader:
            print(scenario, flush=True)
