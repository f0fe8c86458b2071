"""What these tests share. `DLPLUGINS_SOAK=1` selects their long forms."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dlplugins import nn
from dlplugins.graph.cell import LOCK
from tests.helpers import batch

SOAK = os.environ.get("DLPLUGINS_SOAK") == "1"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, fork or RLIMIT_AS")


def scaled(quick, long):
    return long if SOAK else quick


def train(model, seed=0):
    x, y = batch(seed)
    return nn.cross_entropy(model(x), y).train()


def lock_is_free():
    """Asks from another thread, since the lock is reentrant."""

    def attempt():
        return LOCK.acquire(blocking=False) and not LOCK.release()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(attempt).result()


def memory(field="VmRSS"):
    """This process's, in bytes."""
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024


def output_of(script, *arguments):
    """The lines that a new process prints. It must exit cleanly."""
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=scaled(120, 1200),
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()
