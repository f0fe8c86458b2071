"""A comparison as a section of Markdown."""

from collections.abc import Iterator
from textwrap import indent

import numpy as np

from benchmarks.comparison import Comparison
from benchmarks.contenders import COMPILED, JAX, PEERS, PLAIN, TORCH_EAGER
from benchmarks.markdown import duration, mebibytes, table

FIRST_STEP_TARGET = 2.0
MEMORY_TARGET = 2.0

MEASUREMENT_HEADER = (
    "Contender",
    "Median step",
    "Range over rounds",
    "First step",
    "Peak RSS",
    "First losses",
)
RATIO_HEADER = ("Ours", "Against", "Times better", "Range over rounds", "Target", "Met")

Row = tuple[str, ...]


def report(comparison: Comparison) -> str:
    blocks = [f"## {comparison.workload.name}"]
    if comparison.results:
        blocks.append(table(MEASUREMENT_HEADER, measurement_rows(comparison)))
    if ratios := list(ratio_rows(comparison)):
        blocks.append(table(RATIO_HEADER, ratios))
    for name, error in comparison.errors.items():
        blocks += [f"**{name} failed:**", indent(error, "    ")]
    return "\n\n".join(blocks)


def measurement_rows(comparison: Comparison) -> Iterator[Row]:
    for name, result in comparison.results.items():
        verdict = "agree" if comparison.agrees(name) else "**differ**"
        yield (
            name,
            duration(result.step_seconds),
            f"{duration(min(result.round_seconds))} to {duration(max(result.round_seconds))}",
            duration(result.opening.first_step_seconds),
            mebibytes(result.peak_resident_bytes),
            f"{verdict} ({comparison.loss_difference(name):.0e})",
        )


def ratio_rows(comparison: Comparison) -> Iterator[Row]:
    # A contender that computes something else has no speed worth comparing.
    results = {name: each for name, each in comparison.results.items() if comparison.agrees(name)}
    peers = [name for name in results if name in PEERS]
    if not peers:
        return
    fastest = min(peers, key=lambda name: results[name].step_seconds)
    workload = comparison.workload

    for ours, peer, target in (
        (COMPILED, fastest, workload.compiled_target),
        (PLAIN, TORCH_EAGER, workload.plain_target),
    ):
        if ours in results and peer in results:
            ratio = results[peer].step_seconds / results[ours].step_seconds
            by_round = np.divide(results[peer].round_seconds, results[ours].round_seconds)
            spread = f"{by_round.min():.2f}x to {by_round.max():.2f}x"
            yield ratio_row(f"{ours}, step", peer, ratio, target, spread)

    if COMPILED not in results:
        return
    compiled = results[COMPILED]
    if JAX in results:
        ratio = results[JAX].opening.first_step_seconds / compiled.opening.first_step_seconds
        yield ratio_row(f"{COMPILED}, first step", JAX, ratio, FIRST_STEP_TARGET)
    if TORCH_EAGER in results:
        ratio = results[TORCH_EAGER].peak_resident_bytes / compiled.peak_resident_bytes
        yield ratio_row(f"{COMPILED}, peak RSS", TORCH_EAGER, ratio, MEMORY_TARGET)


def ratio_row(measure: str, peer: str, ratio: float, target: float, spread: str = "") -> Row:
    met = "yes" if ratio >= target else "no"
    return measure, peer, f"{ratio:.2f}x", spread, f"{target:g}x", met
