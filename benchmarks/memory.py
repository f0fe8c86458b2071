"""Sample our resident memory over a long training run, and print its growth after warm-up."""

import argparse
import sys
from contextlib import closing

from benchmarks.contenders import COMPILED, PLAIN
from benchmarks.host import describe_host
from benchmarks.markdown import mebibytes, table
from benchmarks.trial import Trial
from benchmarks.worker import ContenderError, Worker
from benchmarks.workloads import WORKLOADS

OURS = (COMPILED, PLAIN)
WORKLOAD = WORKLOADS["mlp_small"]
STEPS = 100_000
STEPS_BETWEEN_SAMPLES = 10_000
SAMPLED_STEPS = range(0, STEPS + 1, STEPS_BETWEEN_SAMPLES)


def sample_resident_bytes(contender_name: str) -> list[int]:
    with closing(Worker()) as worker:
        worker.start(WORKLOAD, contender_name)
        samples = [worker.call(Trial.resident_bytes)]
        for _ in SAMPLED_STEPS[1:]:
            worker.call(Trial.repeat, STEPS_BETWEEN_SAMPLES)
            samples.append(worker.call(Trial.resident_bytes))
    return samples


def report(samples: dict[str, list[int]]) -> str:
    rows = [
        [f"{steps:,}", *map(mebibytes, sizes)]
        for steps, *sizes in zip(SAMPLED_STEPS, *samples.values(), strict=True)
    ]
    growth = [f"{(sizes[-1] - sizes[0]) // 1024:+,} KiB" for sizes in samples.values()]
    return table(["Steps after warm-up", *samples], [*rows, ["**Growth**", *growth]])


def main() -> int:
    argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__).parse_args()
    print(f"# Resident memory, {WORKLOAD.name}\n\n{describe_host()}", flush=True)
    samples = {}
    for name in OURS:
        try:
            samples[name] = sample_resident_bytes(name)
        except ContenderError as error:
            print(f"\n**{name} failed:** {error}", flush=True)
    if samples:
        print(f"\n{report(samples)}")
    return 0 if len(samples) == len(OURS) else 1


if __name__ == "__main__":
    sys.exit(main())
