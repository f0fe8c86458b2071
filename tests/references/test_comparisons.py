"""Every comparison on each machine: with a formula, with a recording, and with PyTorch if it is here."""

import pytest

from tests.references import papers
from tests.references.recordings import ADVICE, RECORDINGS

each_recorded = pytest.mark.parametrize(
    ("recording", "comparison"),
    [
        pytest.param(recording, each, id=each.name)
        for recording in RECORDINGS
        for each in recording.comparisons
    ],
)


@pytest.mark.parametrize("comparison", papers.COMPARISONS, ids=lambda each: each.name)
def test_we_match_the_paper(machine, comparison):
    comparison.assert_close(comparison.ours(machine), comparison.theirs())


@each_recorded
def test_we_match_the_recording(machine, recording, comparison):
    assert comparison.name in recording.results, ADVICE
    comparison.assert_close(comparison.ours(machine), recording.results[comparison.name])


@each_recorded
def test_we_and_the_recording_match_torch(machine, recording, comparison):
    expected = comparison.theirs(pytest.importorskip("torch"))
    comparison.assert_close(comparison.ours(machine), expected)
    assert comparison.name in recording.results, ADVICE
    comparison.assert_close(recording.results[comparison.name], expected)
