"""A comparison as a section of Markdown."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import geometric_mean
from textwrap import indent

import numpy as np

from benchmarks.contenders import COMPILED
from benchmarks.harness.comparison import Comparison, Result
from benchmarks.harness.markdown import duration, mebibytes, table, yes_or_no

RATIO_HEADER = ("Ours", "Against", "Times better", "Range over rounds", "Target", "Met")

Row = tuple[str, ...]


def report(comparison: Comparison) -> str:
    task = comparison.task
    blocks = [f"## {task.name}"]
    if comparison.results:
        header = (
            "Contender",
            f"Median {task.unit}",
            "Range over rounds",
            f"First {task.unit}",
            "Peak RSS",
            "First results",
        )
        blocks.append(table(header, measurement_rows(comparison)))
    if ratios := list(ratio_rows(comparison)):
        blocks.append(table(RATIO_HEADER, ratios))
    return "\n\n".join([*blocks, *problems(comparison)])


def problems(*comparisons: Comparison) -> Iterator[str]:
    for comparison in comparisons:
        task = comparison.task
        for name in comparison.results:
            if not comparison.agrees(name):
                yield f"**{name} differs on {task.name}**, by {comparison.differences[name]:.0e}."
        for name, error in comparison.errors.items():
            yield f"**{name} failed on {task.name}:**\n\n{indent(error, '    ')}"


def measurement_rows(comparison: Comparison) -> Iterator[Row]:
    for name, result in comparison.results.items():
        yield (
            name,
            duration(result.seconds),
            f"{duration(min(result.round_seconds))} to {duration(max(result.round_seconds))}",
            duration(result.opening.first_seconds),
            mebibytes(result.peak_resident_bytes),
            agreement(comparison, name),
        )


def agreement(comparison: Comparison, name: str) -> str:
    verdict = "agree" if comparison.agrees(name) else "**differ**"
    return f"{verdict} ({comparison.differences[name]:.0e})"


def ratio_rows(comparison: Comparison) -> Iterator[Row]:
    unit = comparison.task.unit
    labels = {"time": unit, "first": f"first {unit}", "memory": "peak RSS"}
    for target in comparison.task.targets():
        best = comparison.best(target.peers, target.measure)
        if best and comparison.agrees(target.ours):
            peer, ours = comparison.results[best], comparison.results[target.ours]
            ratio = peer.figure(target.measure) / ours.figure(target.measure)
            yield (
                f"{target.ours}, {labels[target.measure]}",
                best,
                f"{ratio:.2f}x",
                spread(peer, ours) if target.measure == "time" else "",
                f"{target.ratio:.2g}x",
                yes_or_no(ratio >= target.ratio),
            )


def spread(numerator: Result, denominator: Result) -> str:
    by_round = np.divide(numerator.round_seconds, denominator.round_seconds)
    return f"{by_round.min():.2f}x to {by_round.max():.2f}x"


def lead_and_spread(comparison: Comparison, peers: Collection[str]) -> tuple[str, str]:
    """The compiled contender's lead over the fastest peer, or blanks if either is unsound."""
    lead, peer = comparison.lead(COMPILED, peers), comparison.best(peers)
    if not (lead and peer):
        return "", ""
    return f"{lead:.2f}x", spread(comparison.results[peer], comparison.results[COMPILED])


def medians(comparison: Comparison, names: Iterable[str]) -> list[str]:
    results = comparison.results
    return [duration(results[name].seconds) if name in results else "" for name in names]


def summary(comparisons: Sequence[Comparison], peers: Collection[str]) -> str:
    ratios = [ratio for each in comparisons if (ratio := each.lead(COMPILED, peers))]
    return f"Against the faster peer: {mean_and_minimum(ratios, len(comparisons))}"


def mean_and_minimum(ratios: Sequence[float], attempted: int) -> str:
    figures = "unknown"
    if ratios:
        figures = f"geometric mean {geometric_mean(ratios):.2f}x, minimum {min(ratios):.2f}x"
    return f"{figures}, over {len(ratios)} of {attempted}."


def excess(comparison: Comparison, ours: str, baseline: str, limit: float) -> Iterator[str]:
    """Say how much longer one contender takes than another, if both ran."""
    if comparison.agrees(ours) and comparison.agrees(baseline):
        extra = comparison.results[ours].seconds - comparison.results[baseline].seconds
        yield (
            f"{ours} takes {duration(abs(extra))} {'more' if extra > 0 else 'less'} than "
            f"{baseline}. Target: at most {duration(limit)} more. Met: {yes_or_no(extra <= limit)}."
        )
