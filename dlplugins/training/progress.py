"""The progress bar of a `fit`."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from operator import length_hint
from typing import Any


def _is_in_notebook() -> bool:
    """A script may import Jupyter's packages too, so it takes a running kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Progress:
    """One bar over the batches of every epoch. Output that is not a terminal or a notebook gets none."""

    def __init__(self, data: Any, done: int, epochs: int, shown: bool) -> None:
        self._done, self._epochs = done, epochs
        self._bar: Any = None
        if shown:
            with warnings.catch_warnings(action="ignore"):  # Without widgets, a text bar will do.
                from tqdm.auto import tqdm

            length = length_hint(data)
            in_notebook = _is_in_notebook()
            self._bar = tqdm(
                total=length * max(epochs, done) or None,
                initial=length * done,
                unit="batch",
                disable=False if in_notebook else None,
                file=sys.stdout if in_notebook else None,  # There, standard error is shown in red.
            )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def counting(self, batches: Iterable[Any]) -> Iterator[Any]:
        self._done += 1
        if self._bar is not None:
            self._bar.set_description(f"epoch {self._done}/{self._epochs}", refresh=False)
        for batch in batches:
            yield batch
            if self._bar is not None:
                self._bar.update()

    def show(self, metrics: Mapping[str, float]) -> None:
        if self._bar is not None:
            self._bar.set_postfix(
                {name: f"{value:.4g}" for name, value in metrics.items()}, refresh=False
            )
