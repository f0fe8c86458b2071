"""The progress bar of a `fit`."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from operator import length_hint

from toolz import valmap

from dlplugins.training.batches import Batch


class Progress(AbstractContextManager["Progress"]):
    """One bar over the batches of every epoch. Output that is not a terminal or a notebook gets none."""

    def __init__(self, data: object, done: int, epochs: int, shown: bool) -> None:
        self._done, self._epochs = done, epochs
        self._bar = None
        if shown:
            with warnings.catch_warnings(action="ignore"):  # Without widgets, a text bar will do.
                from tqdm.auto import tqdm

            # A script may import Jupyter's packages too, so it takes a running kernel.
            ipython, length = sys.modules.get("IPython"), length_hint(data)
            in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
            self._bar = tqdm(
                total=length * max(epochs, done) or None,
                initial=length * done,
                unit="batch",
                disable=False if in_notebook else None,
                file=sys.stdout if in_notebook else None,  # There, standard error is shown in red.
            )

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def counting(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        self._done += 1
        if self._bar is not None:
            self._bar.set_description(f"epoch {self._done}/{self._epochs}", refresh=False)
        for batch in batches:
            yield batch
            if self._bar is not None:
                self._bar.update()

    def show(self, metrics: Mapping[str, float]) -> None:
        if self._bar is not None:
            self._bar.set_postfix(valmap("{:.4g}".format, metrics), refresh=False)
