"""Time seeded random configurations on a GPU, beside PyTorch, eager and in a CUDA graph."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.command import exit_status
from benchmarks.comparison import Arena
from benchmarks.configurations import draw_configuration
from benchmarks.contenders import COMPILED, TORCH_EAGER, TORCH_GRAPH
from benchmarks.gpu import OnGpu, describe_gpu
from benchmarks.markdown import show
from benchmarks.wide import seeded_command, show_results

PEERS = {TORCH_EAGER: "gpu_torch:WideEager", TORCH_GRAPH: "gpu_torch:WideGraphed"}
CONTENDERS = PEERS | {COMPILED: "gpu_dlplugins:Wide"}
NOTES = "`+(...)` is a residual block. Dropout is off. PyTorch has no Lion, so those are left out."


@dataclass(frozen=True, kw_only=True)
class Drawn(OnGpu):
    @property
    def contenders(self) -> Mapping[str, str]:
        return CONTENDERS


def main() -> int:
    arguments = seeded_command("benchmarks.gpu_wide", __doc__).begin(
        "Random configurations on a GPU"
    )
    show(describe_gpu())
    numbers = arguments.only or range(1, arguments.count + 1)
    drawn = {number: draw_configuration(arguments.seed, number) for number in numbers}
    with Arena() as arena:
        comparisons = {
            number: arena.compare(Drawn.of(each.without_dropout()), arguments.rounds)
            for number, each in drawn.items()
            if each.optimizer != "Lion"
        }
    show_results(arguments.seed, comparisons, PEERS, NOTES)
    return exit_status(comparisons.values())


if __name__ == "__main__":
    sys.exit(main())
