import io
import pickle
import sys

import numpy as np
import pandas as pd
import pytest

from dlplugins import (
    ArgumentError,
    DataError,
    Dataset,
    History,
    ShapeError,
    Trainers,
    hookimpl,
    nn,
)
from plugins_contrib import LearningRate
from tests.helpers import assert_close, batch, classifier, compilations, context, everything
from tests.training.runs import make_trainer, rows

X, Y = rows()
BATCHES = [(X[at : at + 4], Y[at : at + 4]) for at in (0, 4, 8)]


def plain(*plugins, **hyperparameters):
    settings = {"learning_rate": 0.25, "machine": "numpy"} | hyperparameters
    hp = context(LearningRate, *plugins, **settings)
    return hp.Trainer(classifier(hp), nn.cross_entropy, metrics=[nn.accuracy])


class Loader:
    """Like PyTorch's over a stream: it has `__len__`, which raises."""

    def __iter__(self):
        return iter(BATCHES)

    def __len__(self):
        raise TypeError("no length")


class Keyed(nn.Model):
    def __init__(self, hp):
        self.dense = hp.Dense(4, 3)

    def forward(self, inputs, note):
        return self.dense(inputs["x"])


def test_the_documented_fit_learns_plots_and_predicts(hp, tmp_path):
    trainer = hp.Trainer(classifier(hp), nn.cross_entropy, metrics=[nn.accuracy])
    y = (X[:, 0] > 0).astype(int)
    data = Dataset(X, y, batch_size=5, shuffle=True)
    history = trainer.fit(data, epochs=20, validation=Dataset(X, y), checkpoint=tmp_path / "run")
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert (history.epochs, history["val_accuracy"][-1]) == (20, 1)
    assert trainer.predict(X).argmax(-1).tolist() == y.tolist()


@pytest.mark.parametrize(
    "data",
    [
        Dataset(X, Y, batch_size=4),
        Dataset(X.tolist(), Y.tolist(), batch_size=4),
        Dataset(pd.DataFrame(X), pd.Series(Y), batch_size=4),
        Dataset(X.astype(">f4"), Y.astype(">i4"), batch_size=4),
        BATCHES,
        [(pd.DataFrame(x), pd.Series(y)) for x, y in BATCHES],
        [[x.tolist(), y.tolist()] for x, y in BATCHES],
        Loader(),
    ],
    ids=["arrays", "lists", "pandas", "big-endian", "batches", "tables", "nested", "loader"],
)
def test_every_kind_of_data_trains_as_the_plain_loop_does(data, tmp_path):
    trainer, loop = plain(), plain()
    history = trainer.fit(data, 2, checkpoint=tmp_path / "run")
    losses = [nn.cross_entropy(loop.model(x), y).train() for x, y in BATCHES * 2]
    assert_close(everything(trainer.hp, trainer.model), everything(loop.hp, loop.model))
    assert history["loss"][1] == pytest.approx(np.average(losses[3:], weights=[4, 4, 2]), 1e-5)


def test_batches_may_hold_trees_and_text(hp, tmp_path):
    trainer = hp.Trainer(Keyed(hp), nn.cross_entropy)
    assert trainer.fit([({"x": X}, "note", Y)], 2, checkpoint=tmp_path / "run").epochs == 2


def test_a_subclass_of_dataset_is_iterated_its_own_way():
    class FirstOnly(Dataset):
        def __iter__(self):
            yield next(super().__iter__())

    trainer = plain()
    trainer.fit(FirstOnly(X, Y, batch_size=4), 2)
    assert trainer.hp.step == 2


@pytest.mark.parametrize("machine", ["auto", "native"])
def test_a_short_last_batch_costs_one_more_compilation(machine):
    trainer, interpreted = plain(machine=machine), plain()
    for each in (trainer, interpreted):
        each.fit(Dataset(X, Y, batch_size=4), 3)
    assert (trainer.hp.step, compilations(trainer.hp)) == (9, 2)
    assert_close(trainer.history, interpreted.history)


def test_evaluating_and_predicting_do_not_depend_on_the_batch_size():
    trainer = make_trainer()
    assert_close(trainer.evaluate(BATCHES), trainer.evaluate([(X, Y)]))
    np.testing.assert_allclose(trainer.predict(X, batch_size=3), trainer.predict(X), atol=1e-6)
    assert trainer.hp.step == 0


def test_shuffling_follows_the_context_and_differs_by_epoch():
    def orders(seed):
        trainer, seen = plain(seed=seed), []
        trainer.step = lambda numbers: seen.append(numbers.tolist())
        trainer.fit(Dataset(np.arange(20), shuffle=True), 2)
        return seen

    assert orders(1) == orders(1) != orders(2)
    assert orders(1)[0] != orders(1)[1]


@pytest.mark.parametrize("role", ["data", "validation"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([], "empty"),
        ((X, Y), "Dataset"),
        ([X, Y], "Dataset"),
        (X, "Dataset"),
        (3, "Dataset"),
        (iter(BATCHES), "iterator"),
        ([*BATCHES, X], "batch 3"),
    ],
)
def test_what_is_not_batches_is_refused_before_training(role, bad, message):
    trainer = plain()
    with pytest.raises(DataError, match=f"`{role}`") as caught:
        trainer.fit(**{"data": BATCHES, role: bad}, epochs=2)
    assert message in str(caught.value)
    assert trainer.hp.step == 0


def test_misuse_is_named():
    trainer = plain()
    hp, model = trainer.hp, trainer.model
    with pytest.raises(ArgumentError, match="Data goes in a `Dataset`"):
        trainer.fit(X, Y)
    with pytest.raises(ArgumentError, match="list or a dict"):
        hp.Trainer(model, nn.cross_entropy, nn.accuracy)
    with pytest.raises(ArgumentError, match="distinct names"):
        hp.Trainer(model, nn.cross_entropy, [nn.accuracy, nn.accuracy])
    with pytest.raises(ArgumentError, match="scalar layer"):
        hp.Trainer(model, lambda output, y: output).fit(BATCHES)
    with pytest.raises(ArgumentError, match="`each` must give one number"):
        hp.Trainer(model, nn.cross_entropy, {"each": lambda output, y: y}).evaluate(BATCHES)
    with pytest.raises(ShapeError, match="by row"):
        hp.Trainer(nn.Sequential(model, np.transpose), nn.mse_loss).predict(X)


def test_a_plugin_overrides_step_and_evaluate(machine):
    class Counting(Trainers):
        class Trainer:
            def step(self, *batch):
                return super().step(*batch) | {"rows": len(batch[0])}

            def evaluate(self, data):
                return super().evaluate(data) | {"batches": len(data)}

    history = plain(Counting, machine=machine).fit(BATCHES[:2], validation=BATCHES[:2])
    assert (history["rows"], history["val_batches"]) == ([4], [2])


def test_a_weight_that_the_model_misses_is_refused(hp):
    stray = hp.NDArrayWeight(np.ones(3, np.float32), name="stray")
    model, hidden = hp.Dense(4, 3), {stray}
    with pytest.raises(ArgumentError, match=r"`stray`.*model.weights"):
        hp.Trainer(model, lambda out, y: nn.cross_entropy(out * stray, y)).fit(BATCHES)
    with pytest.raises(ArgumentError, match=r"`stray`.*attribute"):
        hp.Trainer(nn.Sequential(model, lambda x: x * sum(hidden)), nn.cross_entropy).fit(BATCHES)
    assert hp.step == 0
    np.sum(stray).train()
    assert hp.step == 1


def test_trainable_weights_of_another_context_are_refused(hp):
    other = plain().hp
    for model in (classifier(other), pickle.loads(pickle.dumps(classifier(hp)))):
        with pytest.raises(ArgumentError, match=r"`0.weight` belongs to another context"):
            hp.Trainer(model, nn.cross_entropy)
    model = nn.Sequential(other.Dense(4, 4), hp.Dense(4, 3))
    model[0].trainable = False
    trainer = hp.Trainer(model, nn.cross_entropy)
    assert trainer.fit(BATCHES).epochs == 1

    class Thawing:
        @hookimpl
        def after_epoch(self):
            model[0].trainable = True

    hp.hooks.register(Thawing())
    for _ in range(2):  # In the course of a fit, and then at the start of one.
        with pytest.raises(ArgumentError, match=r"`0.weight` belongs to another context"):
            trainer.fit(BATCHES, 2)
        assert (hp.step, other.step) == (6, 0)


def test_hooks_see_the_fit_and_may_stop_it():
    events = []

    class Watcher(Trainers):
        @hookimpl
        def before_fit(self, trainer):
            events.append(("before", trainer.hp.step))

        @hookimpl
        def after_epoch(self, trainer, epoch, metrics):
            events.append((epoch, "val_loss" in metrics))
            if epoch == 1:
                trainer.stop()

        @hookimpl
        def after_fit(self, trainer, history):
            events.append(("after", history.epochs))

    plain(Watcher).fit(BATCHES, 9, validation=BATCHES)
    assert events == [("before", 0), (0, True), (1, True), ("after", 2)]


@pytest.mark.parametrize(("is_terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_the_bar_shows_in_a_terminal_alone(monkeypatch, is_terminal, progress):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    plain().fit(BATCHES, 2, progress=progress)
    if is_terminal and progress:
        assert all(part in screen.getvalue() for part in ("epoch 2/2", "6/6", "loss="))
    else:
        assert not screen.getvalue()


def test_history_keeps_its_lists_in_step():
    history = History()
    history.add({"a": 1})
    history.add({"b": 2})
    np.testing.assert_equal(dict(history), {"a": [1, np.nan], "b": [np.nan, 2]})


def test_history_plots_training_beside_validation():
    pytest.importorskip("matplotlib").use("Agg")
    from matplotlib import pyplot

    figure = History(loss=[2, 1], accuracy=[0, 1], val_loss=[3, 2]).plot()
    pyplot.close(figure)
    drawn = {p.get_ylabel(): [list(line.get_ydata()) for line in p.lines] for p in figure.axes}
    assert drawn == {"loss": [[2, 1], [3, 2]], "accuracy": [[0, 1]]}


def test_plotting_without_matplotlib_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        History().plot()


@pytest.mark.parametrize(
    ("packed", "unpacked"),
    [
        (lambda y: {"weight": 2, "y": y}, lambda target: target["y"]),
        (lambda y: (y, y), lambda target: target[0]),
        (lambda y: [y, y], lambda target: target[0]),
        (list, np.stack),
        (np.ndarray.tolist, np.array),
    ],
)
def test_batches_count_by_their_rows_whatever_holds_the_target(packed, unpacked):
    hp, x, y = context(machine="numpy"), np.zeros((10, 1)), np.zeros((10, 1))
    y[-1] = 10
    model = hp.Dense(1, 1, bias=False)
    trainer = hp.Trainer(model, lambda output, target: nn.mse_loss(output, unpacked(target)))
    assert trainer.evaluate([(x[:9], packed(y[:9])), (x[9:], packed(y[9:]))]) == {"loss": 10}


@pytest.mark.parametrize("weight", [None, [1.0, 5.0, 0.2]])
def test_metrics_over_padded_labels_do_not_depend_on_the_batch_size(weight):
    hp, (x, y) = context(LearningRate, learning_rate=0.0, machine="numpy"), batch(rows=20)
    y[:7] = -100
    model = classifier(hp)

    def loss(output, target):
        return 2 * nn.cross_entropy(output, target, weight)

    trainer, output = hp.Trainer(model, loss, [nn.accuracy]), model(x).predict()
    expected = {"loss": loss(output, y), "accuracy": np.mean(output.argmax(1)[7:] == y[7:])}
    data = Dataset(x, y, batch_size=6)
    assert trainer.evaluate(data) == pytest.approx(expected)
    history = trainer.fit(data, progress=False)
    assert {name: values[0] for name, values in history.items()} == pytest.approx(expected)
