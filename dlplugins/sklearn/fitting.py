"""What an estimator adds to a trainer: sparse rows, sample weights and early stopping."""

import math
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from dlplugins.core.errors import ShapeError
from dlplugins.core.hooks import hookimpl
from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import DType, Shape, Value
from dlplugins.training.dataset import Dataset
from dlplugins.training.trainer import Trainers

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 1024, 1 << 23


class Sparse(Protocol):
    """One of SciPy's matrices."""

    shape: Shape
    dtype: DType

    def __getitem__(self, rows: Array | slice) -> "Sparse": ...
    def toarray(self) -> Array: ...


Features = Array | Sparse


def rows_at_once(x: Features) -> int:
    """How many rows to predict in one batch. It is dense, however sparse `x` is."""
    return int(np.clip(_BYTES_AT_ONCE // (x.shape[1] * x.dtype.itemsize), 1, _ROWS_AT_ONCE))


def dense(x: Features) -> Array:
    return x if isinstance(x, np.ndarray) else x.toarray()


class Rows(Dataset):
    """Some rows of `x`, which may be sparse. Only a batch at a time is copied, or made dense.

    `announce` is given the size of each batch before it, and 0 after the last.
    """

    def __init__(self, x: Features, target: Array, rows: Array, size: int, shuffle: bool) -> None:
        super().__init__(rows, target[rows], batch_size=size, shuffle=shuffle)
        self._x = x
        self.announce: Callable[[int], None] = lambda size: None

    def batches(self, turn: int, default_seed: int | None) -> Iterator[tuple[Array, ...]]:
        for rows, target in super().batches(turn, default_seed):
            self.announce(len(rows))
            yield dense(self._x[rows]), target
        self.announce(0)


class Loss:
    """A loss over rows. If `weighted`, the target has each row's weight as an extra last column."""

    def __init__(self, function: Callable[..., Value], outputs: int, weighted: bool) -> None:
        self._function, self._outputs, self._weighted = function, outputs, weighted

    def __call__(self, output: Value, target: Array) -> Value:
        expected = (len(target), self._outputs)
        if getattr(output, "shape", None) != expected:
            found = getattr(output, "shape", type(output).__name__)
            raise ShapeError(f"The model must give (rows, outputs), here {expected}, not {found}.")
        if not self._weighted:
            return self._function(output, target)
        losses = self._function(output, target[:, :-1], reduction="none")
        return (losses.reshape(len(target), -1) * target[:, -1:].astype(losses.dtype)).mean()


class BestEpoch:
    """Stops a fit whose validation loss has stalled, and goes back to its lowest."""

    def __init__(self, patience: int, margin: float) -> None:
        self._patience, self._margin = patience, margin
        self._lowest, self._waited = math.inf, 0

    @hookimpl
    def after_epoch(self, trainer: Trainers.Trainer, metrics: dict[str, float]) -> None:
        loss = metrics["val_loss"]
        self._waited = 0 if loss < self._lowest - self._margin else self._waited + 1
        self._lowest = min(self._lowest, loss)
        trainer.keep_best(loss, "val_loss", rewinds=True)
        if self._waited >= self._patience:
            trainer.stop()
