import numpy as np
import pytest

from dlplugins import NonFiniteError, symbolic
from plugins_contrib import Dumping, LearningRate
from tests.helpers import context


def dumping(folder, **options):
    return context(LearningRate, Dumping, learning_rate=1.0, dumping_path_prefix=folder, **options)


def dumped(folder):
    return sorted(np.load(path).item() for path in folder.iterdir())


def test_every_update_of_a_compiled_step_is_dumped(machine, tmp_path):
    w = dumping(str(tmp_path / "new" / "run"), machine=machine).NDArrayWeight([12.0])
    step = symbolic(lambda: w.train()).compile()
    for _ in range(12):
        step()
    assert dumped(tmp_path / "new" / "run") == list(range(12))


def test_a_second_run_overwrites_nothing(tmp_path):
    dumping(tmp_path).DoubleWeight(1.0, name="w").train()
    dumping(tmp_path).DoubleWeight(2.0, name="w").train()
    assert dumped(tmp_path) == [0, 1]
    assert np.load(tmp_path / "w-000001.npy") == 0


@pytest.mark.parametrize("name", ["w", "a/b", "../up", "..", "a\\b:*?", "вес 1", "\0", "é" * 500])
def test_weights_that_share_any_name_each_get_a_file_in_the_folder(tmp_path, name):
    hp = dumping(tmp_path / "run")
    (hp.DoubleWeight(1.0, name=name) + hp.DoubleWeight(2.0, name=name)).train()
    assert dumped(tmp_path / "run") == [0, 1]
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]


def test_a_refused_step_dumps_nothing(tmp_path):
    with pytest.raises(NonFiniteError):
        (dumping(tmp_path).DoubleWeight(1.0) * np.nan).train()
    assert dumped(tmp_path) == []


def test_a_file_in_the_folders_place_is_kept_and_so_is_the_weight(tmp_path):
    (tmp_path / "taken").write_text("notes")
    w = dumping(tmp_path / "taken").DoubleWeight(1.0)
    with pytest.raises(OSError, match="taken"):
        w.train()
    assert ((tmp_path / "taken").read_text(), w.data, w.dumps) == ("notes", 1, 0)
