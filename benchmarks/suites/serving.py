"""Count predictions a second from one model, called by one Python thread and by two."""

import json
import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from statistics import median

from benchmarks.harness.command import add_cases, add_rounds, show_heading
from benchmarks.harness.markdown import show, table
from benchmarks.tasks.workloads import WORKLOADS

SERVER = "benchmarks.contenders.dlplugins.serving"
TARGETS = {"transformer": 1.7}


def add_arguments(parser: ArgumentParser) -> None:
    add_cases(parser, WORKLOADS)
    add_rounds(parser)


def run(arguments: Namespace) -> int:
    show_heading("Serving from threads", arguments.rounds)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    rows = []
    for name in arguments.cases:
        script = f"from {SERVER} import measure; measure({name!r}, {arguments.rounds})"
        output = subprocess.check_output([sys.executable, "-c", script], env=environment)
        for way, rounds in json.loads(output).items():
            rates = [f"{median(each):,.0f}" for each in zip(*rounds, strict=True)]
            gains = [two / one for one, two in rounds]
            gain = f"{median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})"
            rows.append([name, way, *rates, gain, str(TARGETS.get(name, ""))])
    show(table(["Workload", "Call", "One thread", "Two", "Times as many", "Target"], rows))
    return 0
