"""Changes a model a few tensors at a time, and yet all or not at all.

One transaction would hold a second copy of the model. This shelves what it overwrites instead.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from dlplugins.core.errors import CheckpointError, UnsupportedError
from dlplugins.graph.cell import Cell, Transaction, current, hand_over, is_tracing, within
from dlplugins.symbolic.recording import CONSTANTS
from dlplugins.training.deferred import HELD_BYTES, LazyTensor, Shelf

T = TypeVar("T")


class Journal:
    def __init__(self) -> None:
        self._undos: list[Callable[[], object]] = []
        self._shelf = Shelf()
        self.new_cells: set[Cell] = set()
        """Those that an undo removes, so that their values need not be kept."""

    def note(self, undo: Callable[..., object], *arguments: object) -> None:
        """Call it before the change. `undo` must bear being called without it, and twice."""
        self._undos.append(partial(undo, *arguments))

    def note_item(self, holder: Any, key: object) -> None:
        """Call it before `holder[key]` is assigned or deleted."""
        own = holder.maps[0] if isinstance(holder, ChainMap) else holder
        try:
            self.note(_put_item, own, key, own[key])
        except (KeyError, ValueError):  # The second is a closure's empty cell.
            self.note(_remove_item, own, key)

    def write_cells(self, writers: Iterable[Callable[[], object]]) -> None:
        """Calls each, and commits what they have written whenever that has grown large."""
        if is_tracing():
            for write in writers:
                write()
            return
        transaction, size = Transaction(), 0
        for write in writers:
            known = len(transaction.writes)
            within(current, transaction, write)
            new = islice(reversed(transaction.writes.values()), len(transaction.writes) - known)
            size += sum(getattr(value, "nbytes", 0) for value in new)
            if size > HELD_BYTES:
                self._commit(transaction)
                transaction, size = Transaction(), 0
        self._commit(transaction)

    def _commit(self, transaction: Transaction) -> None:
        for cell in transaction.writes.keys() - self.new_cells:
            old = cell.read()
            self.note(_put_back, cell, self._shelf.put(old) if type(old) is np.ndarray else old)
        hand_over(transaction.writes, transaction.parent)

    def undo(self) -> None:
        while self._undos:
            try:
                self._undos[-1]()
                self._undos.pop()
            except KeyboardInterrupt:  # A second Ctrl-C waits until the model is whole.
                continue
            except OSError as error:
                raise CheckpointError(
                    "Loading failed, and so did reading the model's earlier values back from a "
                    "temporary file. The model is partly loaded: load it again before using it."
                ) from error


def all_or_nothing(change: Callable[[Journal], T]) -> T:
    """Hold the domains of the cells that it changes."""
    journal = Journal()
    try:
        return change(journal)
    except BaseException:
        journal.undo()
        raise


def _put_back(cell: Cell, old: Any) -> None:
    with suppress(UnsupportedError):  # A weight that is replaced took no write either.
        cell.write(np.array(old) if isinstance(old, np.ndarray | LazyTensor) else old)


def _put_item(holder: Any, key: object, old: object) -> None:
    holder[key] = old
    CONSTANTS.set(CONSTANTS.value + 1, "a constant that was put back")


def _remove_item(holder: Any, key: object) -> None:
    with suppress(KeyError, ValueError):
        del holder[key]
    CONSTANTS.set(CONSTANTS.value + 1, "a constant that was put back")
