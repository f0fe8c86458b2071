"""The benchmarks' command works, and our contenders run and learn. Nothing here is timed."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.contenders import COMPILED, FIRST_RUN, FIT, PLAIN, SECOND_RUN
from benchmarks.suites import calls, digits, dynamic, modes, operations, peaks, predict
from benchmarks.tasks import kernels, large_configurations
from benchmarks.tasks.configurations import draw_configuration
from benchmarks.tasks.generated_jobs import draw_job
from benchmarks.tasks.jobs import JOBS
from benchmarks.tasks.research import RESEARCH_JOBS
from benchmarks.tasks.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
TINY_TRANSFORMER = {"blocks": 1, "width": 8, "heads": 2}
TINY_JOBS = {
    "text": TINY_TRANSFORMER | {"longest": 12, "tokens": 20},
    "tagger": {"width": 4, "hidden": 4, "longest": 6, "tokens": 20},
    "graphs": {"width": 4},
    "sweep": {"models": 1},
    "long": TINY_TRANSFORMER | {"length": 5, "classes": 9},
    "gpt2": TINY_TRANSFORMER | {"length": 5, "classes": 9},
    "resnet": {"side": 16, "width": 4, "stages": 2, "blocks_per_stage": 1, "classes": 3},
    "depthwise": {"side": 8, "width": 4, "expansion": 2, "stages": 2, "classes": 3},
    "unet": {"side": 4, "width": 2, "poolings": 1, "classes": 3},
}
TINY_RESEARCH = {
    "per_example": {"side": 4, "channels": (2, 2), "hidden": 4, "classes": 3},
    "ensemble": {"widths": (4,), "members": 2},
    "maml": {"hidden": 4, "shots": 2, "inner_steps": 1},
    "ode": {"features": 2, "hidden": 3, "accuracy": 1e-3},
    "hmc": {"features": 2, "leaps": 2},
    "muon": {"widths": (4,), "classes": 3},
    "muon_bfloat16": {"widths": (4,), "classes": 3},
    "shampoo": {"widths": (4,), "classes": 3},
    "fourier": {"points": 8, "width": 2, "modes": 2, "layers": 1},
    "gaussian_process": {},
}
TRAINEES = [
    *((WORKLOADS["mlp_small"], ours) for ours in (COMPILED, PLAIN, FIT)),
    (replace(WORKLOADS["cnn"], side=8, channels=(1, 2)), PLAIN),
    (replace(WORKLOADS["lstm"], length=3, hidden=4), PLAIN),
    (replace(WORKLOADS["transformer"], length=3, **TINY_TRANSFORMER), PLAIN),
    (replace(dynamic.TASKS["gated"], widths=(4, 4, 4, 4, 3)), PLAIN),
    (replace(dynamic.TASKS["tree"], leaves=3), PLAIN),
    (dynamic.TASKS["python_optimizer"], PLAIN),
    (draw_configuration(0, 3).without_dropout(), COMPILED),
]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def name_of(value):
    return getattr(value, "name", value)


def test_the_help_lists_what_the_readme_does_and_imports_no_framework():
    done = python("-X", "importtime", "-m", "benchmarks")
    readme = (ROOT / "benchmarks" / "README.md").read_text(encoding="utf-8")
    documented = re.findall(r"^\| `([\w-]+)`", readme.split("\n## ")[0], re.MULTILINE)
    assert done.returncode == 0
    assert {"steps", "jobs", "all"} <= set(documented)
    assert re.findall(r"^ {4}([\w-]+)", done.stdout, re.MULTILINE) == documented
    assert not re.search(r"\| +(dlplugins|torch|jax|pytensor|autograd|sklearn)\b", done.stderr)


def test_a_job_runs_twice_in_workers_with_the_same_losses():
    options = ["--scale", "0.001", "--contenders", FIRST_RUN, SECOND_RUN]
    done = python("-m", "benchmarks", "jobs", "graphs", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| agree") == 2


@pytest.mark.parametrize(("workload", "ours"), TRAINEES, ids=name_of)
def test_a_contender_learns_one_batch(workload, ours):
    trial = replace(workload, batch_size=min(workload.batch_size, 4)).trial(ours)
    batch = next(trial.batches)
    first, second, third = (trial.contender.train([batch]) for _ in range(3))
    assert first > second > third


@pytest.mark.parametrize("name", TINY_JOBS)
def test_a_jobs_model_learns_one_batch(name):
    job = replace(JOBS[name], batch_size=4, steps=1, **TINY_JOBS[name])
    ((weights, (batch,)),) = job.draw_runs()
    contender = job.load(FIRST_RUN)(job, weights)
    first, second, third = (contender.train([batch]) for _ in range(3))
    assert first > second > third


@pytest.mark.parametrize("name", RESEARCH_JOBS)
def test_a_research_job_moves_at_each_step(name):
    job = replace(RESEARCH_JOBS[name], batch_size=4, steps=1, **TINY_RESEARCH[name])
    ((weights, (batch,)),) = job.draw_runs()
    contender = job.load(FIRST_RUN)(job, weights)
    first, second, third = (contender.train([batch]) for _ in range(3))
    assert np.isfinite([first, second, third]).all()
    # A sampler's energy need not fall.
    assert first != second != third if name == "hmc" else first > second > third


@pytest.mark.parametrize(
    ("task", "ours"),
    [
        (predict.Prediction(name="predict", workload=WORKLOADS["linear"]), COMPILED),
        (operations.make_task("softmax", 10, gradient=True), COMPILED),
        (kernels.upsampling(channels=2, side=2, stride=2), COMPILED),
        (kernels.filling(length=3), COMPILED),
        (kernels.CacheWrite(name="cache", positions=4), COMPILED),
        (calls.SCANS["10"], COMPILED),
        (modes.Regression(name="modes", parameters=3, warm_up_calls=0), "forward"),
        (digits.Digits(name="digits", warm_up_calls=0), FIT),
    ],
    ids=name_of,
)
def test_a_call_gives_finite_results(task, ours):
    checked = task.trial(ours).start().checked
    assert checked
    assert all(np.isfinite(part).all() for part in checked)


def test_a_model_that_is_saved_is_loaded_by_the_next_task(tmp_path):
    save, load = peaks.checkpoint_tasks(tmp_path, width=3, layers=2)
    saved, loaded = (task.trial(peaks.OURS).start().checked for task in (save, load))
    assert np.array_equal(saved, loaded)


def test_large_configurations_reach_real_sizes():
    drawn = [large_configurations.draw_large_configuration(0, number) for number in range(1, 161)]
    assert {(2048,), (3, 224, 224)} <= {each.input_shape for each in drawn}
    assert any("width 768" in str(each) for each in drawn)
    assert large_configurations.draw_large_configuration(0, 2) == drawn[1]


def test_a_generated_job_depends_on_its_seed_and_number_alone():
    drawn = [draw_job(5, number) for number in range(1, len(JOBS) + 1)]
    assert [type(job) for job in drawn] == [type(job) for job in JOBS.values()]
    assert draw_job(5, 2) == drawn[1] != draw_job(6, 2)
