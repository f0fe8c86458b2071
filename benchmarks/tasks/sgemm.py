"""The machine's rate on a large float32 product, as a yardstick for a step's matrix work."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from benchmarks.contenders import COMPILED
from benchmarks.harness.calling import Calling
from benchmarks.harness.comparison import Comparison, compare
from benchmarks.harness.trial import Task, Trial
from benchmarks.tasks.workloads import WORKLOADS

SIDE = 2048


@dataclass(frozen=True, kw_only=True)
class Sgemm(Task):
    unit = "product"

    @property
    def contenders(self) -> Mapping[str, str]:
        return {"numpy": ""}

    def trial(self, contender: str) -> Trial:
        a, b, out = np.random.default_rng(0).standard_normal((3, SIDE, SIDE), dtype=np.float32)
        return Calling(lambda: np.matmul(a, b, out=out)[0, 0], checked=1, warm_up=1)


def measure_rate(rounds: int) -> float:
    """Return NumPy's FLOPs a second in its best turn, in a process set up as a contender's is."""
    return 2 * SIDE**3 / min(compare(Sgemm(name="sgemm"), rounds).results["numpy"].round_seconds)


def share_of_rate(comparison: Comparison, rate: float) -> Iterator[str]:
    if comparison.agrees(COMPILED):
        flops = WORKLOADS[comparison.task.name].matrix_flops()
        reached = flops / comparison.results[COMPILED].seconds
        yield (
            f"{COMPILED} does its matrix work at {reached / 1e9:.3g} GFLOP/s: "
            f"{reached / rate:.1%} of NumPy's `sgemm` rate, {rate / 1e9:.0f} GFLOP/s."
        )
