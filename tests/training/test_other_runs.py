"""A checkpoint resumes for a run that behaves alike, whatever its names, and for no other."""

import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from dlplugins import CheckpointError, Dataset, Weights, fusible, hookimpl, nn, stop_gradient
from plugins_contrib import Adam, EarlyStopping
from tests.helpers import context
from tests.training.runs import ROOT, bits, rows

X, Y = rows(12)
SMOOTHING = 0.1


def run(machine, loss=nn.cross_entropy, middle=nn.tanh, p=0.25, metrics=(), plugins=(), **given):
    """Gives the trainer, and its `fit` with the data bound."""
    data = given.pop("data", Dataset(X, Y, batch_size=6))
    validation, first = given.pop("validation", None), given.pop("first", lambda x: x)
    hp = context(Adam, *plugins, machine=machine, **given)
    model = nn.Sequential(first, hp.Dense(4, 5), middle, hp.Dropout(p), hp.Dense(5, 3))
    trainer = hp.Trainer(model, loss, metrics)
    return trainer, partial(trainer.fit, data, validation=validation, progress=False)


def smoothed(share):
    return lambda output, y: nn.cross_entropy(output, y, label_smoothing=share)


@dataclass
class Scaled:
    gain: float

    def __call__(self, output, y):
        return self.gain * nn.cross_entropy(output, y)


def huber(delta):
    return lambda output, y: nn.huber_loss(output, np.eye(3)[y], delta=delta)


def above(threshold):
    return {"share": lambda output, y: np.mean(output > threshold)}


class Scheduled:
    schedule: object = None


def scaling(gain):
    class Scaling(Weights):
        class Optimizer(Weights.Optimizer):
            @fusible
            def delta(self):
                return super().delta() * gain

    return [Scaling]


def signing():
    class Scaling(Weights):
        class Optimizer(Weights.Optimizer):
            @fusible
            def delta(self):
                return np.sign(super().delta())

    return [Scaling]


class Shifted(Dataset):
    def __init__(self, shift):
        super().__init__(X, Y, batch_size=6)
        self.shift = shift

    def __iter__(self):
        return ((x + self.shift, y) for x, y in super().__iter__())


class Halved(Dataset):
    def batches(self, turn, default_seed):
        return ((x / 2, y) for x, y in super().batches(turn, default_seed))


class Loader:
    def __init__(self, fold):
        self.fold, self.passes = fold, 0

    def __len__(self):
        return 1

    def __iter__(self):
        self.passes += 1
        yield X[self.fold :: 2], Y[self.fold :: 2]


def either(name, *values):
    return lambda which: {name: values[which]}


def made(name, make, *arguments, **others):
    return lambda which: {name: make(arguments[which]), **others}


HALVES = Dataset(X[:6], Y[:6]), Dataset(X[6:], Y[6:])
SCHEDULED = {"plugins": [Scheduled]}
CHANGES = {
    "closure": ("the loss", made("loss", smoothed, 0.1, 0.11)),
    "attribute": ("the loss", made("loss", Scaled, 1.0, 1.001)),
    "class weight": (
        "the loss",
        made("loss", lambda w: partial(nn.cross_entropy, weight=[1, 1, w]), 2, 3),
    ),
    "far errors": ("the loss", made("loss", huber, 5.0, 6.0)),
    "activation": ("the model", either("middle", nn.tanh, nn.relu)),
    "dropout": ("`3.p`", either("p", 0.25, 0.26)),
    "gradient": ("the model", either("middle", nn.tanh, lambda x: stop_gradient(nn.tanh(x)))),
    "metric": ("the metric `share`", made("metrics", above, 0.0, 0.3)),
    "new metric": ("the metric `accuracy`", either("metrics", [], [nn.accuracy])),
    "function": ("`schedule`", made("schedule", lambda k: lambda t: k * t, 1, 2, **SCHEDULED)),
    "ufunc": ("`schedule`", made("schedule", partial(getattr, np), "sin", "cos", **SCHEDULED)),
    "object": ("`schedule`", made("schedule", Scaled, 1, 2, **SCHEDULED)),
    "plugin's closure": ("the code of Scaling", made("plugins", scaling, 1.0, 2.0)),
    "plugin's code": ("the code of Scaling", either("plugins", scaling(1.0), signing())),
    "own __iter__": ("the data", made("data", Shifted, 1, 2)),
    "own batches": ("the data", either("data", Halved(X, Y), Dataset(X, Y))),
    "sparse": (
        "the data",
        made("data", lambda k: [(sparse.csr_array(k * X), Y)], 1, 2, first=lambda x: x.toarray()),
    ),
    "columns": (
        "the data",
        made("data", lambda names: Dataset(pd.DataFrame(X, columns=[*names]), Y), "abcd", "dcba"),
    ),
    "swapped": ("the data", lambda k: {"data": HALVES[k], "validation": HALVES[1 - k]}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_behaviour_is_refused_and_the_same_resumes(machine, change, tmp_path):
    (message, options), path = CHANGES[change], tmp_path / "run"
    history = run(machine, **options(0))[1](1, checkpoint=path)
    other, fit = run(machine, **options(1))
    content, before, attributes = path.read_bytes(), bits(other.model), dict(vars(other.model))
    with pytest.raises(CheckpointError, match=f"differs in {message}"):
        fit(2, checkpoint=path)
    assert (path.read_bytes(), bits(other.model)) == (content, before)
    assert vars(other.model) == attributes
    assert run(machine, **options(0))[1](1, checkpoint=path) == history
    assert fit(1, checkpoint=path, resume=True) == history


def test_a_global_counts_and_a_name_does_not(machine, tmp_path, monkeypatch):
    def renamed(logits, labels):
        return nn.cross_entropy(logits, labels, label_smoothing=SMOOTHING)

    history = run(machine, smoothed(0.1))[1](1, checkpoint=tmp_path / "run")
    assert run(machine, renamed, np.tanh)[1](1, checkpoint=tmp_path / "run") == history
    monkeypatch.setitem(globals(), "SMOOTHING", 0.2)
    with pytest.raises(CheckpointError, match="the loss"):
        run(machine, renamed)[1](1, checkpoint=tmp_path / "run")


def test_a_loss_that_is_built_of_other_operations_resumes(machine, tmp_path):
    def by_hand(logits, labels):
        return -np.mean(np.sum(nn.log_softmax(logits) * np.eye(3, dtype="f")[labels], axis=1))

    history = run(machine, learning_rate=0.3)[1](15, checkpoint=tmp_path / "run")
    assert run(machine, by_hand, learning_rate=0.3)[1](1, checkpoint=tmp_path / "run") == history


def annealed(machine, gain=1.0):
    class Annealing:
        beta: float = 1.0

        @hookimpl
        def after_epoch(self):
            self.beta /= 2

    trainer, fit = run(machine, plugins=[Annealing])
    trainer.loss = lambda output, y: gain * trainer.hp.beta * nn.cross_entropy(output, y)
    return trainer, fit


def test_the_loss_is_judged_at_the_hyperparameters_that_the_run_reached(machine, tmp_path):
    annealed(machine)[1](2, checkpoint=tmp_path / "run")
    other, fit = annealed(machine, gain=2.0)
    with pytest.raises(CheckpointError, match="the loss"):
        fit(3, checkpoint=tmp_path / "run")
    assert other.hp.beta == 1
    assert annealed(machine)[1](3, checkpoint=tmp_path / "run") == annealed(machine)[1](3)


@pytest.mark.parametrize("role", ["data", "validation"])
def test_a_loader_needs_resume_and_is_left_alone(machine, role, tmp_path):
    history, other = run(machine, **{role: Loader(0)})[1](1, checkpoint=tmp_path / "run"), Loader(1)
    fit = run(machine, **{role: other})[1]
    with pytest.raises(CheckpointError, match=r"loader.*resume=True"):
        fit(1, checkpoint=tmp_path / "run")
    assert (fit(1, checkpoint=tmp_path / "run", resume=True), other.passes) == (history, 0)


def test_an_opaque_hyperparameter_needs_resume(machine, tmp_path):
    fit = run(machine, schedule=threading.Lock(), **SCHEDULED)[1]
    fit(1, checkpoint=tmp_path / "run")
    with pytest.raises(CheckpointError, match="`schedule` cannot be compared"):
        fit(2, checkpoint=tmp_path / "run")


def test_a_checkpoint_does_not_disturb_a_run(machine, tmp_path):
    class Noisy(nn.Model):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls + np.random.normal(size=x.shape)

    histories = []
    for path in (None, tmp_path / "run"):
        np.random.seed(1)
        histories.append(run(machine, first=Noisy())[1](3, checkpoint=path))
    assert histories[0] == histories[1]


def with_everything(machine, path, epochs):
    options = {"plugins": [*scaling(0.5), Scheduled], "schedule": [smoothed(1), Scaled({"a", "b"})]}
    fit = run(machine, smoothed(0.1), metrics=above(0), data=Shifted(1), **options)[1]
    return fit(epochs, checkpoint=path)


def test_a_new_process_resumes(machine, tmp_path):
    call = f"with_everything({machine!r}, {str(tmp_path / 'run')!r}, 1)"
    command = [sys.executable, "-c", f"from tests.training.test_other_runs import *; {call}"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": "1"}, check=True)
    whole = with_everything(machine, tmp_path / "whole", 2)
    assert with_everything(machine, tmp_path / "run", 2) == whole


FIXTURES = Path(__file__).parent / "fixtures"


def by_names(machine):
    """What wrote `by_names.safetensors`, in a release that recorded no behaviour."""
    options = {"plugins": [Scheduled, EarlyStopping], "schedule": partial(smoothed, 1)}
    loss = partial(nn.cross_entropy, reduction="sum")
    return run(machine, loss, data=Loader(0), validation=[(X, Y)], **options)[1]


def test_a_file_that_records_names_resumes_by_them(machine, tmp_path):
    path = tmp_path / "run"
    path.write_bytes((FIXTURES / "by_names.safetensors").read_bytes())
    with pytest.raises(CheckpointError, match="the data, the loss"):
        run(machine)[1](4, checkpoint=path)
    history, whole = by_names(machine)(4, checkpoint=path), by_names(machine)(4)
    assert history["val_loss"] == pytest.approx(whole["val_loss"], rel=1e-5)


def test_a_file_that_records_behaviour_resumes_in_every_later_release(machine, tmp_path):
    """Never write the fixture again. It came from the same call, with one epoch."""
    path = tmp_path / "run"
    path.write_bytes((FIXTURES / "by_behaviour.safetensors").read_bytes())
    history = run(machine, smoothed(0.1), metrics=[nn.accuracy])[1](2, checkpoint=path)
    assert history["loss"] == pytest.approx(run(machine, smoothed(0.1))[1](2)["loss"], rel=1e-5)


MANY, LABELS = rows(300)
MANY[151] = 40  # No probe tries this row.


class Clipping(nn.Model):
    def __init__(self, limit):
        self.limit = limit

    def forward(self, x):
        return np.minimum(x, self.limit)


def over(limit):
    return lambda output, y: nn.cross_entropy(output, y) + np.mean(np.maximum(output - limit, 0))


UNTRIED = {
    "closure": made("first", lambda limit: lambda x: np.minimum(x, limit), 10, 20),
    "attribute": made("first", Clipping, 10, 20),
    "partial": made("first", lambda limit: partial(np.clip, a_min=-9, a_max=limit), 10, 20),
    "code": either("first", lambda x: x, lambda x: np.where(x > 10, 0, x)),
    "loss": made("loss", over, 500, 600),
    "metric": made("metrics", above, 500, 600),
}


@pytest.mark.parametrize("where", ["data", "list", "validation"])
@pytest.mark.parametrize("change", UNTRIED)
def test_what_may_differ_on_rows_that_are_not_tried_is_refused(machine, change, where, tmp_path):
    data = Dataset(MANY, LABELS, batch_size=300)
    sets = {"data": list(data)} if where == "list" else {where: data}
    history = run(machine, **sets, **UNTRIED[change](0))[1](1, checkpoint=tmp_path / "run")
    other, fit = run(machine, **sets, **UNTRIED[change](1))
    before = bits(other.model)
    with pytest.raises(CheckpointError, match="only some rows"):
        fit(1, checkpoint=tmp_path / "run")
    assert bits(other.model) == before
    assert run(machine, **sets, **UNTRIED[change](0))[1](1, checkpoint=tmp_path / "run") == history


def test_options_and_logs_that_do_not_bear_on_a_large_run_may_differ(machine, tmp_path):
    def fit(epochs, path):
        options, log = SimpleNamespace(epochs=epochs, smoothing=0.1), [epochs]

        def loss(output, y):
            log.append(len(y))
            return nn.cross_entropy(output, y, label_smoothing=options.smoothing)

        return run(machine, loss, data=Dataset(MANY, LABELS, batch_size=300))[1](
            epochs, checkpoint=path
        )

    fit(1, tmp_path / "run"), fit(2, tmp_path / "run")
    assert fit(3, tmp_path / "run") == fit(3, tmp_path / "whole")
