import shutil

import numpy as np
import pytest

from dlplugins import Dataset, UnsupportedError, hookimpl, load, nn
from plugins_contrib import Adam, EarlyStopping, WeightAverage
from tests.helpers import context
from tests.training.runs import bits, fit, make_trainer, network, read_file, rows, write_file

SCORES = [5, 3, 2.9, 4, 6, 7]


class Scripted:
    """Gives each epoch its score, notes the model, and may end the process."""

    def __init__(self, last=None):
        self.last, self.seen = last, []

    @hookimpl(tryfirst=True)
    def after_epoch(self, trainer, epoch, metrics):
        if epoch == self.last:
            raise KeyboardInterrupt
        metrics["loss"] = SCORES[epoch]
        self.seen.append(own(bits(trainer.model)[0]))


def own(tensors):
    return {name: each for name, each in tensors.items() if not name.startswith("@")}


def scripted(machine, patience, last=None):
    options = {"stopping_patience": patience, "stopping_margin": 0.5}
    trainer, script = make_trainer(machine, WeightAverage, EarlyStopping, **options), Scripted(last)
    trainer.hp.hooks.register(script)
    return trainer, script.seen


@pytest.mark.parametrize(("patience", "epochs"), [(3, 5), (9, 6)])
def test_a_fit_ends_on_its_best_epoch_even_within_the_margin(machine, patience, epochs):
    trainer, seen = scripted(machine, patience)
    assert fit(trainer, 6, None).epochs == epochs
    assert own(bits(trainer.model)[0]) == seen[2] != seen[-1]
    assert {"1.running_mean", "0.weight@average"} <= seen[2].keys()
    assert trainer.hp.step == 2 * epochs


def test_the_best_validation_loss_is_that_of_the_result(machine):
    hp = context(Adam, WeightAverage, EarlyStopping, learning_rate=0.2, machine=machine)
    trainer, (x, y) = hp.Trainer(network(hp), nn.cross_entropy), rows()
    validation = Dataset(x, (y + 1) % 3)
    losses = trainer.fit(Dataset(x, y), 30, validation)["val_loss"]
    assert trainer.evaluate(validation)["loss"] == pytest.approx(min(losses))
    assert min(losses) < losses[-1] - 0.01


@pytest.mark.parametrize("patience", [3, 9])
@pytest.mark.parametrize("is_killed", [True, False])
def test_the_best_lasts_through_a_resume(machine, patience, is_killed, tmp_path):
    whole, path = scripted(machine, patience)[0], tmp_path / "run"
    history = fit(whole, 6, tmp_path / "whole")
    if is_killed:
        with pytest.raises(KeyboardInterrupt):
            fit(scripted(machine, patience, last=4)[0], 6, path)
    else:
        fit(scripted(machine, patience)[0], 4, path)
    for _ in range(2):  # The second time, nothing is left to train.
        resumed = scripted(machine, patience)[0]
        assert fit(resumed, 6, path) == history
        assert bits(resumed.model) == bits(whole.model)


@pytest.mark.parametrize(("patience", "epoch"), [(3, 2), (9, 5)])
def test_the_file_of_a_stopped_run_holds_the_best(machine, patience, epoch, tmp_path):
    (trainer, seen), twin = scripted(machine, patience), scripted(machine, patience)[0]
    fit(trainer, 6, tmp_path / "run")
    load(tmp_path / "run", twin.model)
    assert own(bits(twin.model)[0]) == seen[epoch]


def test_a_file_with_no_best_offers_its_last(machine, tmp_path):
    (trainer, seen), path = scripted(machine, 9), tmp_path / "run"
    fit(trainer, 4, path)
    tensors, record = read_file(path)
    del record["fit"]["best"]
    write_file(path, {n: x for n, x in tensors.items() if not n.startswith("@best/")}, record)
    resumed = scripted(machine, 9)[0]
    fit(resumed, 6, path)
    assert own(bits(resumed.model)[0]) == seen[3]


def test_a_best_on_other_data_is_dropped(machine, tmp_path):
    fit(scripted(machine, 9)[0], 4, tmp_path / "run")
    trainer, seen = scripted(machine, 9)
    trainer.fit(Dataset(*rows(12)), 6, checkpoint=tmp_path / "run", resume=True)
    assert own(bits(trainer.model)[0]) == seen[0]


def test_there_is_no_best_outside_a_fit():
    with pytest.raises(UnsupportedError, match="while `fit`"):
        make_trainer().keep_best(1.0)


def test_a_groups_rate_falls_with_the_rest_and_resumes(machine, tmp_path):
    def grouped():
        trainer = make_trainer(machine, min_learning_rate=0.004)
        trainer.hp.group(trainer.model[0], learning_rate=0.5)
        trainer.hp.group(trainer.model[4], learning_rate=0.001)
        return trainer

    whole, resumed = grouped(), grouped()
    fit(whole, 4, tmp_path / "whole")
    fit(grouped(), 2, tmp_path / "run")
    fit(resumed, 4, shutil.copy(tmp_path / "run", tmp_path / "copy"))
    rates = [resumed.model[at].bias.group_settings["learning_rate"] for at in (0, 4)]
    assert np.array_equal([*rates, resumed.hp.learning_rate], [0.5 / 8, 0.001, 0.004])
    assert bits(resumed.model) == bits(whole.model)
