"""Checkpoints that release 0.1.0 wrote load whole, and go on as they did there."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from dlplugins import CheckpointError, DLPluginsWarning, load, save
from dlplugins.training.checkpoints import contexts_of, gather
from tests.training.fixtures.released import CASES, FOLDER, adapting, fit, path_of
from tests.training.runs import read_file

pytestmark = pytest.mark.filterwarnings("ignore:The release that wrote this checkpoint left out")
NUMBERS = json.loads((FOLDER / "numbers.json").read_text())


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_every_tensor_is_found_with_its_value(machine, name):
    model = CASES[name].make(machine).model
    missing, unexpected = load(path_of(name), model, strict=CASES[name].strict)
    assert unexpected == []
    assert all(name == "gru_left_out" and not each.startswith("1.") for each in missing)
    found, _ = gather(model, contexts_of(model))
    for key, stored in load_file(path_of(name)).items():
        np.testing.assert_array_equal(found[key], stored, err_msg=key, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_training_goes_on_to_the_numbers_of_the_release(machine, name):
    found = CASES[name].go_on(path_of(name), machine)
    for key, expected in NUMBERS[name].items():
        np.testing.assert_allclose(found[key], expected, rtol=0, atol=1e-4, err_msg=key)


def test_a_fit_resumes_from_an_epoch_that_ended_in_a_window(machine):
    path = shutil.copy(path_of("epoch_ended_in_a_window"), ".")
    (first,) = read_file(path)[1]["fit"]["history"]["loss"]
    trainer = CASES["epoch_ended_in_a_window"].make(machine)
    losses = fit(trainer, 4, path)["loss"]
    assert (losses[0], len(losses), trainer.hp.step) == (first, 4, 16)
    assert losses[-1] < first


def test_weights_that_the_release_left_out_are_named(machine):
    model = CASES["gru_left_out"].make(machine).model
    with pytest.warns(DLPluginsWarning, match=r"left out `0\.gru\.cells\.0\.hidden_bias`"):
        assert len(load(path_of("gru_left_out"), model).missing) == 4


def test_a_file_reports_the_format_that_it_was_written_in():
    assert {read_file(path_of(name))[1]["format"] for name in CASES} == {1}
    save("new", adapting("numpy").model)
    assert read_file("new")[1]["format"] == 2


def test_a_fitted_adapter_knows_its_alpha_and_a_saved_one_does_not(machine):
    model = adapting(machine, alpha=4.0).model
    with pytest.raises(CheckpointError, match=r"lora_alpha=32\.0.*lora_alpha=4\.0"):
        load(path_of("lora_fitted"), model)
    assert load(path_of("lora_saved"), model) == ([], [])
