"""Real processes. For the long form, set `DLPLUGINS_KILLS=200`."""

import os
import random
import signal
import time

import numpy as np
import pytest

from dlplugins import load, save
from tests.training.runs import bits, fit, make_trainer, run, start, take_steps

KILLS = int(os.environ.get("DLPLUGINS_KILLS", "3"))
BALLAST = 500_000  # So that the process spends most of its time saving.


def test_seven_native_steps_equal_three_and_four_in_a_new_process(tmp_path):
    path, model, resumed = tmp_path / "model", make_trainer("native").model, make_trainer().model
    take_steps(model, 3)
    save(path, model)
    take_steps(model, 4)
    assert run("go on", "native", path, 4) == 0
    load(path, resumed)
    assert bits(resumed) == bits(model)


@pytest.mark.parametrize("machine", ["numpy", "auto"])
def test_a_killed_fit_ends_as_one_left_alone(tmp_path, machine):
    path, whole, resumed = tmp_path / "run", make_trainer(machine), make_trainer(machine)
    history = fit(whole, 5, tmp_path / "whole")
    assert run("fit", machine, path, 6) == -signal.SIGKILL
    assert fit(make_trainer(machine), 0, path).epochs == 3
    assert run("fit", machine, path, -1) == 0
    assert fit(resumed, 0, path) == history
    assert bits(resumed.model) == bits(whole.model)
    assert resumed.hp.learning_rate == whole.hp.learning_rate < 0.02


@pytest.mark.parametrize("kill", range(KILLS))
def test_a_kill_while_saving_leaves_a_whole_checkpoint(tmp_path, kill):
    with start("keep saving", "numpy", tmp_path / "model", BALLAST) as process:
        try:
            process.stdout.readline()
            time.sleep(random.Random(kill).uniform(0, 0.1))
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    whole, resumed = make_trainer(), make_trainer(seed=1)
    for each in (whole, resumed):
        each.model.ballast = each.hp.NDArrayWeight(np.ones(BALLAST))
    load(tmp_path / "model", resumed.model)
    take_steps(resumed.model, 2)
    take_steps(whole.model, resumed.hp.step)
    assert bits(resumed.model) == bits(whole.model)
