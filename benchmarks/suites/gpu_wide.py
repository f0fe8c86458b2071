"""Time seeded random configurations on a GPU, beside PyTorch, eager and in a CUDA graph."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.contenders import COMPILED, TORCH_EAGER, TORCH_GRAPH
from benchmarks.harness.command import (
    exit_status,
    show_heading,
)
from benchmarks.harness.comparison import Arena
from benchmarks.harness.host import describe_gpu
from benchmarks.harness.markdown import show
from benchmarks.suites import wide
from benchmarks.suites.gpu import OnGpu

PEERS = {TORCH_EAGER: "torch.gpu:WideEager", TORCH_GRAPH: "torch.gpu:WideGraphed"}
CONTENDERS = PEERS | {COMPILED: "dlplugins.gpu:Wide"}
NOTES = "`+(...)` is a residual block. Dropout is off. PyTorch has no Lion, so those are left out."


@dataclass(frozen=True, kw_only=True)
class Drawn(OnGpu):
    @property
    def contenders(self) -> Mapping[str, str]:
        return CONTENDERS


def add_arguments(parser: ArgumentParser) -> None:
    wide.add_selection(parser)


def run(arguments: Namespace) -> int:
    show_heading("Random configurations on a GPU", arguments.rounds)
    show(describe_gpu())
    with Arena() as arena:
        comparisons = {
            number: arena.compare(Drawn.of(each.without_dropout()), arguments.rounds)
            for number, each in wide.selected(arguments).items()
            if each.optimizer != "Lion"
        }
    wide.show_results(arguments.seed, comparisons, PEERS, NOTES)
    return exit_status(comparisons.values())
