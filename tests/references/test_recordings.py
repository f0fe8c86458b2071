"""The recorded files are those that their cases would make today."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.references.comparison import Comparison
from tests.references.recordings import ADVICE, FOLDER, RECORDINGS, Recording


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda each: each.path.name)
def test_a_recording_is_current(recording):
    assert recording.is_current(), ADVICE


def test_the_files_are_all_used_and_small():
    assert set(FOLDER.glob("*.npz")) == {each.path for each in RECORDINGS}
    assert sum(each.path.stat().st_size for each in RECORDINGS) < 400_000


def test_a_recording_keeps_its_results_until_its_source_changes(tmp_path):
    results = {"label": [np.float32([[0.1, 2]]), np.float64(1 / 3)]}
    comparison = Comparison("name", None, lambda peer: results, rtol=0, atol=0)
    source = tmp_path / "cases.py"
    source.write_text("stride = 1")
    recording = Recording(SimpleNamespace(__file__=source, COMPARISONS=[comparison]))
    recording.path = tmp_path / "cases.npz"
    assert not recording.is_current()
    recording.write(SimpleNamespace(__version__="1"))
    assert recording.is_current()
    comparison.assert_close(recording.results["name"], results)
    source.write_text("stride = 2")
    assert not recording.is_current()
