"""Measure peak memory beside PyTorch: long attention, recomputation, saving and loading."""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np

from benchmarks.contenders import COMPILED, PLAIN, TORCH_EAGER
from benchmarks.harness.calling import CallTask
from benchmarks.harness.command import (
    add_cases,
    add_contenders,
    add_rounds,
    exit_status,
    show_heading,
)
from benchmarks.harness.comparison import Comparison, compare
from benchmarks.harness.markdown import duration, mebibytes, show, table, yes_or_no
from benchmarks.harness.report import Row, agreement, problems
from benchmarks.suites.jobs import MOST_EXTRA_BYTES
from benchmarks.tasks.workloads import Transformer

OURS, RECOMPUTING, TORCH_RECOMPUTING = "dlplugins", "recompute", "torch-checkpoint"
TRAINEES = {
    TORCH_EAGER: "torch.steps:Eager",
    TORCH_RECOMPUTING: "torch.peaks:Recomputing",
    COMPILED: "dlplugins.steps:Compiled",
    PLAIN: "dlplugins.steps:Plain",
    RECOMPUTING: "dlplugins.peaks:Recomputing",
}
MOST_ACTIVATIONS, MOST_TIME = 0.25, 1.4
Only = Collection[str] | None


@dataclass(frozen=True, kw_only=True)
class LargeTransformer(Transformer):
    trainees: tuple[str, ...]
    tolerance: float = 1e-3
    checked_steps: int = 3
    warm_up_steps: int = 0

    @property
    def contenders(self) -> Mapping[str, str]:
        return {name: TRAINEES[name] for name in self.trainees}


@dataclass(frozen=True, kw_only=True)
class Checkpoint(CallTask):
    """Saving or loading square dense layers. A call returns the last one's bias."""

    action: Literal["save", "load"]
    folder: Path
    width: int
    layers: int

    @property
    def contenders(self) -> Mapping[str, str]:
        return {
            TORCH_EAGER: f"torch.peaks:{self.action}_model",
            OURS: f"dlplugins.peaks:{self.action}_model",
        }

    def last_bias(self) -> np.ndarray:
        """A model has it when it is saved, and so must have it once it is loaded."""
        return np.arange(self.width, dtype=np.float32)


LONG = LargeTransformer(
    name="attention", length=8192, batch_size=1, trainees=(TORCH_EAGER, COMPILED, PLAIN)
)
DEEP = LargeTransformer(
    name="recompute",
    blocks=24,
    length=256,
    batch_size=16,
    trainees=(TORCH_EAGER, TORCH_RECOMPUTING, COMPILED, RECOMPUTING),
)


def checkpoint_tasks(folder: Path, width: int = 2032, layers: int = 20) -> list[Checkpoint]:
    """By default 330 MB, in layers so small that making one hardly raises the peak."""
    return [
        Checkpoint(name=action, action=action, folder=folder, width=width, layers=layers)
        for action in ("save", "load")
    ]


def show_peaks(comparison: Comparison) -> None:
    def rows() -> Iterator[Row]:
        for name, result in comparison.results.items():
            sizes = map(mebibytes, (result.added_bytes, result.peak_resident_bytes))
            yield name, *sizes, duration(result.seconds), agreement(comparison, name)

    task = comparison.task
    header = ("Contender", "Peak RSS added", "Peak RSS", f"Median {task.unit}", "First results")
    show(f"## {task.name}", table(header, rows()), *problems(comparison))


def against_pytorch(comparison: Comparison, ours: str, allowance: int = 0) -> Iterator[str]:
    if comparison.agrees(ours) and comparison.agrees(TORCH_EAGER):
        limit = comparison.results[TORCH_EAGER].added_bytes + allowance
        met = yes_or_no(comparison.results[ours].added_bytes <= limit)
        extra = f" plus {allowance >> 20} MiB" if allowance else ""
        yield f"Target: {ours} adds no more than PyTorch{extra}. Met: {met}."


def attention(rounds: int, only: Only) -> list[Comparison]:
    show_peaks(comparison := compare(LONG, rounds, only))
    show(*against_pytorch(comparison, COMPILED), *against_pytorch(comparison, PLAIN))
    return [comparison]


def savings(full: Comparison, bare: Comparison, keeping: str, recomputing: str) -> Iterator[str]:
    names = keeping, recomputing
    if not all(each.agrees(name) for each in (full, bare) for name in names):
        return
    before, after = (
        full.results[name].added_bytes - bare.results[name].added_bytes for name in names
    )
    time = full.results[recomputing].seconds / full.results[keeping].seconds
    yield (
        f"{recomputing}: activations take {mebibytes(after)} in place of {mebibytes(before)}, "
        f"and a step {time:.2f} times as long."
    )
    if recomputing == RECOMPUTING:
        yield (
            f"Target: {MOST_ACTIVATIONS:.0%} of the memory. "
            f"Met: {yes_or_no(after <= MOST_ACTIVATIONS * before)}. "
            f"Target: {MOST_TIME} times as long. Met: {yes_or_no(time <= MOST_TIME)}."
        )


def recompute(rounds: int, only: Only) -> list[Comparison]:
    show_peaks(full := compare(DEEP, rounds, only))
    # With so few tokens, all that is left is gradients, the optimizer's state and the compiler.
    bare = compare(replace(DEEP, name="recompute, 2 by 8 tokens", batch_size=2, length=8), 1, only)
    show(*savings(full, bare, TORCH_EAGER, TORCH_RECOMPUTING))
    show(*savings(full, bare, COMPILED, RECOMPUTING), *problems(bare))
    return [full, bare]


def checkpoint(rounds: int, only: Only) -> list[Comparison]:
    with TemporaryDirectory() as folder:
        comparisons = [compare(task, rounds, only) for task in checkpoint_tasks(Path(folder))]
    for comparison in comparisons:
        show_peaks(comparison)
        show(*against_pytorch(comparison, OURS, MOST_EXTRA_BYTES))
    return comparisons


CASES = {case.__name__: case for case in (attention, recompute, checkpoint)}


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, CASES)
    add_rounds(parser, 3)
    add_contenders(parser, [*TRAINEES, OURS])


def run(arguments: Namespace) -> int:
    show_heading("Peak memory", arguments.rounds)
    comparisons = []
    for name in arguments.cases:
        comparisons += CASES[name](arguments.rounds, arguments.contenders)
    return exit_status(comparisons)
