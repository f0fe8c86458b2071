"""Seeded random jobs: the fixed ones with other sizes, which nothing has been tuned to."""

from dataclasses import replace
from random import Random

from benchmarks.tasks.configurations import draw_size
from benchmarks.tasks.jobs import JOBS, Job

# The least and the most of each size. A transformer's width is drawn as that of one head.
RANGES = {
    "text": {
        "blocks": (1, 4),
        "heads": (2, 6),
        "width": (16, 48),
        "shortest": (2, 20),
        "longest": (40, 200),
        "tokens": (500, 20_000),
        "classes": (2, 30),
    },
    "tagger": {
        "width": (24, 150),
        "hidden": (48, 300),
        "shortest": (2, 15),
        "longest": (30, 150),
        "tokens": (500, 20_000),
        "classes": (5, 60),
    },
    "graphs": {
        "rounds": (2, 5),
        "width": (24, 150),
        "fewest_nodes": (4, 20),
        "most_nodes": (25, 80),
        "features": (4, 60),
        "classes": (2, 20),
    },
    "sweep": {"models": (10, 40), "features": (5, 200), "classes": (2, 20)},
    "deep": {
        "blocks": (6, 20),
        "heads": (2, 6),
        "width": (16, 48),
        "length": (24, 100),
        "classes": (100, 2000),
    },
    "long": {
        "blocks": (1, 3),
        "heads": (2, 6),
        "width": (16, 48),
        "length": (700, 2500),
        "classes": (60, 1000),
    },
    "gpt2": {
        "blocks": (2, 8),
        "heads": (6, 12),
        "width": (40, 72),
        "length": (48, 200),
        "classes": (10_000, 55_000),
    },
    "resnet": {
        "side": (64, 240),
        "width": (24, 72),
        "stages": (3, 4),
        "blocks_per_stage": (1, 3),
        "classes": (10, 1000),
    },
    "depthwise": {
        "side": (64, 224),
        "width": (16, 44),
        "expansion": (3, 6),
        "stages": (4, 7),
        "classes": (10, 1000),
    },
    "unet": {"side": (64, 192), "width": (12, 48), "poolings": (2, 4), "classes": (2, 40)},
}
# Only these count towards a job's random stream, so that a further family alters no other's sizes.
NUMBERED_FAMILIES = 8
SWEEP_WIDTHS = (16, 250)


def draw_job(seed: int, number: int) -> Job:
    """It depends on the seed and its number alone. Families are taken in turn, from number 1."""
    turn, place = divmod(number - 1, len(RANGES))
    family = list(RANGES)[place]
    stream = turn * NUMBERED_FAMILIES + place + 1 if place < NUMBERED_FAMILIES else (family, turn)
    random, job = Random(f"{seed} {stream}"), JOBS[family]
    ranges = RANGES[family] | {
        "batch_size": (job.batch_size // 2, job.batch_size * 3 // 2),
        "steps": (job.steps // 2, job.steps * 3 // 2),
    }
    sizes = {name: draw_size(random, *bounds) for name, bounds in ranges.items()}
    if "heads" in sizes:
        sizes["width"] *= sizes["heads"]
    if "poolings" in sizes:
        sizes["side"] -= sizes["side"] % 2 ** sizes["poolings"]
    if family == "sweep":
        sizes["widths"] = tuple(draw_size(random, *SWEEP_WIDTHS) for _ in range(3))
    return replace(job, name=f"{family} {number}", **sizes)


def describe_sizes(job: Job) -> str:
    family = job.name.split()[0]
    names = [*RANGES[family], *["widths"] * (family == "sweep"), "batch_size"]
    return ", ".join(f"{name} {getattr(job, name)}" for name in names)
