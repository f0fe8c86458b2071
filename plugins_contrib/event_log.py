"""An event file for TensorBoard, in tensorboardX's records.

Its `SummaryWriter` will not do: `flush` leaves events in a queue, a second writer within one second
overwrites the first one's file, and names lose their spaces and punctuation.
"""

import itertools
import os
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dlplugins import import_extra

_BUCKETS = 30
_FLUSH_SECONDS = 5.0


def tensorboardx(module: str) -> Any:
    return import_extra(f"tensorboardX.{module}", "The TensorBoard plugin")


class EventLog:
    """A new file in `folder`. It is flushed and closed when collected, or at exit."""

    def __init__(self, folder: Path, step: int) -> None:
        self._events = tensorboardx("proto.event_pb2")
        self.process = os.getpid()
        folder.mkdir(parents=True, exist_ok=True)
        if step == 0:
            _set_earlier_run_aside(folder)
        # TensorBoard reads a run's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        path = folder.absolute() / f"events.out.tfevents.{seconds}.{nanoseconds:09}.{self.process}"
        self._writer = tensorboardx("record_writer").RecordWriter(str(path))
        self._pending: list[bytes] = []
        self._flushed_at = time.monotonic()
        weakref.finalize(self, _close, self._writer, self._pending, self.process)
        self._add(self._events.Event(file_version="brain.Event:2"))
        self.restart(step)

    def restart(self, step: int) -> None:
        """Makes readers drop what the run's files hold from `step` on, as `purge_step` does."""
        event = self._events.Event(step=step)
        event.session_log.status = self._events.SessionLog.START
        self._add(event)

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        event = self._events.Event(step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._add(event)

    def add_histograms(self, step: int, arrays: Mapping[str, object]) -> None:
        event = self._events.Event(step=step)
        for tag, array in arrays.items():
            given = np.asarray(array)
            parts = [given.real, given.imag] if np.iscomplexobj(given) else given
            values = np.asarray(parts, np.float64)
            values = values[np.isfinite(values)]
            if values.size:
                event.summary.value.add(tag=tag, histo=_histogram(values))
        self._add(event)

    def flush(self) -> None:
        _write(self._writer, self._pending)
        self._flushed_at = time.monotonic()

    def _add(self, event: Any) -> None:
        event.wall_time = time.time()
        self._pending.append(event.SerializeToString())
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()


def _set_earlier_run_aside(folder: Path) -> None:
    """TensorBoard takes a folder for one run, so a new start in it would hide all that it holds."""
    if files := [file for file in folder.glob("*tfevents*") if file.is_file()]:
        numbered = (folder / f"earlier-{number}" for number in itertools.count(1))
        aside = next(each for each in numbered if not each.exists())
        aside.mkdir(exist_ok=True)
        for file in files:
            with suppress(FileNotFoundError):  # Another process that starts here has moved it.
                file.rename(aside / file.name)


def _histogram(values: np.ndarray) -> dict[str, object]:
    lowest, highest = values.min(), values.max()
    # Given a count in place of edges, NumPy refuses a range that is only a few floats wide.
    edges = np.unique(np.linspace(lowest, highest, _BUCKETS + 1))
    counts, edges = np.histogram(values, edges if len(edges) > 1 else [lowest, highest])
    return {
        "min": lowest,
        "max": highest,
        "num": values.size,
        "sum": values.sum(),
        "sum_squares": values @ values,
        "bucket_limit": edges[1:].tolist(),
        "bucket": counts.tolist(),
    }


def _write(writer: Any, pending: list[bytes]) -> None:
    records, pending[:] = pending[:], []
    for record in records:
        writer.write(record)
    if records:
        writer.flush()


def _close(writer: Any, pending: list[bytes], process: int) -> None:
    try:
        if os.getpid() == process:  # A forked child has a copy of what its parent will write.
            _write(writer, pending)
    finally:
        writer.close()
