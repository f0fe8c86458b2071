"""What these tests share. `DLPLUGINS_SOAK=1` selects their long forms."""

import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from dlplugins import nn
from dlplugins.graph import locking
from tests.helpers import batch

SOAK = os.environ.get("DLPLUGINS_SOAK") == "1"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, fork or RLIMIT_AS")


def scaled(quick, long):
    return long if SOAK else quick


def train(model, seed=0):
    x, y = batch(seed)
    return nn.cross_entropy(model(x), y).train()


def lock_is_free():
    """Asks from another thread, since the locks are reentrant."""

    def attempt():
        domains = filter(None, (reference() for reference in list(locking._domains)))
        locks = [lock for each in domains for lock in (each.mutex, *each.readers.values())]
        return all(lock.acquire(blocking=False) and not lock.release() for lock in locks)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(attempt).result()


@contextmanager
def only_new_finalizers():
    """Python drops a Ctrl-C that falls in a finalizer or in a callback of the collector, and
    earlier tests leave those of other libraries behind.
    """
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        gc.callbacks[:0] = callbacks


@contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@contextmanager
def ctrl_c_on_alarm():
    with (
        only_new_finalizers(),
        handling(signal.SIGINT, signal.default_int_handler),
        handling(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT)),
    ):
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def interrupt_after(delay, action):
    """Repeats `action` under `ctrl_c_on_alarm`, and gives the interrupt that must stop it."""

    # Not inline: in Python 3.12 and 3.13.0, a `try` may not cover the jump at the end of a loop.
    def repeat():
        signal.setitimer(signal.ITIMER_REAL, delay)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            action()
        # The timer reads 0 before its signal arrives, which may be on another thread.
        for _ in range(500):
            time.sleep(0.01)

    try:
        repeat()
    except KeyboardInterrupt as error:
        return error
    pytest.fail(f"The Ctrl-C after {delay} seconds was lost.")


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
