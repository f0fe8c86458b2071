"""`Trainer.fit` as one job or one MPI rank, which takes its orders on standard input."""

import sys
from itertools import islice
from time import perf_counter

from benchmarks.contenders.dlplugins.parts import make_context
from benchmarks.contenders.dlplugins.steps import build_model
from benchmarks.tasks.workloads import WORKLOADS
from dlplugins import nn
from plugins_contrib import Adam, DataParallel


def serve(name: str, ranks: int) -> None:
    """For each count that it reads, takes that many steps and prints the seconds of one."""
    hp = make_context(*[Adam, DataParallel][:ranks])
    trainer = hp.Trainer(build_model(WORKLOADS[name], hp), nn.cross_entropy)
    batches = WORKLOADS[name].stream(lambda array: array)
    while line := hp.on_leader(sys.stdin.readline).strip():
        epoch, started = list(islice(batches, int(line))), perf_counter()
        loss = trainer.fit(epoch, progress=False)["loss"][0]
        if hp.is_leader:
            print((perf_counter() - started) / len(epoch), loss, flush=True)
