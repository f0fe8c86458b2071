"""Each scenario of `job.py` makes its own assertions, on every rank."""

import subprocess
import sys
from pathlib import Path

import pytest

from dlplugins import MissingExtraError
from dlplugins.training import parallel, ranks
from plugins_contrib import DataParallel
from tests.helpers import context

ROOT = Path(__file__).parents[2]
SCENARIOS = [
    "matches_one_process",
    "pads_and_transforms_as_one_process",
    "weighs_by_the_labels_that_count",
    "adds_up_sums_and_windows",
    "tells_counts_from_constants",
    "refuses_pairs_that_it_would_split",
    "normalises_by_the_rows_of_all_ranks",
    "refuses_rows_that_meet",
    "takes_what_meets_within_a_row",
    "measures_the_whole_set",
    "shares_out_data_as_users_hold_it",
    "averages_whichever_context_has_the_loss",
    "notices_ranks_that_have_drifted_apart",
    "serves_plain_and_compiled_loops",
    "draws_masks_of_its_own",
    "dumps_once",
    "stops_together",
    "survives_a_bad_batch_on_one_rank",
    "refuses_what_differs",
    "starts_a_run",
]


def launch(ranks, folder, *scenarios):
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks)] if ranks > 1 else []
    command = [
        *mpiexec,
        sys.executable,
        "-W",
        "error",
        "-m",
        "tests.parallel.job",
        folder,
        *scenarios,
    ]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("job")


@pytest.fixture(scope="module")
def job(folder):
    """One job for them all, since each takes a second to start."""
    return launch(2, folder, *SCENARIOS)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_two_ranks(job, scenario):
    assert scenario in job.stdout.split(), job.stderr


def test_a_new_job_resumes_from_what_rank_0_alone_wrote(job, folder):
    assert job.returncode == 0, job.stderr
    resumed = launch(2, folder, "resumes")
    assert resumed.returncode == 0, resumed.stderr
    assert resumed.stderr.count("Resuming from") == 1
    assert not (folder / "1").exists()


@pytest.mark.parametrize("ranks", [1, 3])
def test_other_numbers_of_ranks(ranks, tmp_path):
    done = launch(ranks, tmp_path, "weighs_by_the_labels_that_count")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("scenario", "said"),
    [
        ("raises", "ZeroDivisionError"),
        ("raises_before_any_context", "no data"),
        ("exits", "Rank 1 is ending"),
        ("is_killed", ""),
    ],
)
def test_a_rank_that_fails_ends_the_job(scenario, said, tmp_path):
    done = launch(2, tmp_path, scenario)
    assert done.returncode != 0
    assert said in done.stderr
    assert scenario not in done.stdout.split()


def test_without_mpi4py_the_error_names_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    monkeypatch.setattr(parallel, "ranks", ranks.Ranks)  # An earlier test may have started MPI.
    with pytest.raises(MissingExtraError, match="pip install mpi4py"):
        context(DataParallel)
