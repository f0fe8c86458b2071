"""Users have files like this one. Never write it again: a new format gets a fixture of its own.

It came from `fit(make_trainer(), 2, path)`.
"""

import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from dlplugins import load
from tests.training.runs import bits, fit, make_trainer

FIXTURE = Path(__file__).parent / "fixtures" / "format_1.safetensors"


def test_format_1_opens_whole():
    trainer = make_trainer(seed=1)
    hp, model = trainer.hp, trainer.model
    assert load(FIXTURE, model) == ([], [])
    stored = {name: (a.dtype, a.shape, a.tobytes()) for name, a in load_file(FIXTURE).items()}
    assert bits(model)[0] == stored
    assert model[4].bias.data == pytest.approx([0.10061128, -0.16901127, 0.03521007])
    assert model[4].bias.first_moment[0] == pytest.approx(-0.0130164037)
    assert model[1].running_var[0] == pytest.approx(0.76014924)
    assert (hp.step, hp.plateau_best) == (4, 1.1137189865112305)
    assert hp.random.stream.cell(True).read() == 3948308845846928947
    assert hp.rng.random() == 0.33791122550713326


def test_a_fit_resumes_from_format_1(machine, tmp_path):
    trainer = make_trainer(machine)
    history = fit(trainer, 4, shutil.copy(FIXTURE, tmp_path))
    assert history["loss"][:2] == [1.1137189865112305, 1.0126642882823944]
    assert history["loss"][2:] == pytest.approx([1.0158161, 0.9573172], abs=1e-4)
    assert trainer.model[4].bias.data == pytest.approx([0.1070991, -0.1645198, 0.0241269], abs=1e-4)
    assert (trainer.hp.step, trainer.hp.learning_rate) == (8, 0.02 / 8)
