"""Real processes. For the long form, set `DLPLUGINS_KILLS=200`."""

import os
import random
import shutil
import time

import pytest

from dlplugins import load, save
from tests.training.runs import (
    KILLED,
    STEADY,
    ballasted,
    bits,
    fit,
    kill_process,
    make_trainer,
    run,
    start,
    take_steps,
)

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
    assert run("fit", machine, path, 6) == KILLED
    assert fit(make_trainer(machine), 0, path).epochs == 3
    assert run("fit", machine, path, -1) == 0
    assert fit(resumed, 0, path) == history
    assert bits(resumed.model) == bits(whole.model)
    assert resumed.hp.learning_rate == whole.hp.learning_rate < 0.02


@pytest.mark.parametrize("kill", range(KILLS))
def test_a_fit_killed_at_any_moment_leaves_a_checkpoint_that_resumes_exactly(tmp_path, kill):
    path, machine = tmp_path / "run", "auto" if kill % 4 == 1 else "numpy"
    with start("keep fitting", machine, path, BALLAST) as process:
        try:
            process.stdout.readline()
            time.sleep(random.Random(kill).uniform(0, 0.1))
        finally:
            kill_process(process.pid)
    assert process.returncode == KILLED
    whole, resumed = (ballasted(make_trainer(machine, **STEADY), BALLAST) for _ in range(2))
    epochs = fit(resumed, 0, path).epochs + 2
    assert epochs > 2
    assert fit(resumed, epochs, path) == fit(whole, epochs, tmp_path / "whole")
    assert bits(resumed.model) == bits(whole.model)
    shutil.rmtree(tmp_path)
