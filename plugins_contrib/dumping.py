"""Writes weights to disk as they train."""

import itertools
from pathlib import Path
from urllib.parse import quote

import numpy as np

from dlplugins import Incidental, State, Value, Weights

_LONGEST_NAME = 180


class Dumping(Weights):
    """After each update of a weight, writes it to `<dumping_path_prefix>/<name>-<update>.npy`.

    No file is ever overwritten: if the name is taken, by an earlier run or by another weight, the
    new file is `<name>-<update>~2.npy`, and so on.
    """

    dumping_path_prefix: Incidental[Path]

    class Weight(Weights.Weight):
        hp: "Dumping"
        dumps = State(0)

        def backward(self, delta: Value) -> None:
            super().backward(delta)
            self.dumps += 1
            name = quote(self.name, safe="")[-_LONGEST_NAME:]
            if self.hp.is_leader:
                _save_new(self.hp.dumping_path_prefix, f"{name}-{self.dumps:06}", self.data)


def _save_new(folder: Path, stem: str, data: np.ndarray) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count(1):
        path = folder / (f"{stem}.npy" if attempt == 1 else f"{stem}~{attempt}.npy")
        try:
            file = path.open("xb")
        except FileExistsError:
            continue
        try:
            with file:
                np.save(file, data)
        except BaseException:
            path.unlink()  # Half a file would pass for a dump.
            raise
        return
