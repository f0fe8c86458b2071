"""PyTorch's results, kept in files so that the comparisons need no PyTorch."""

import hashlib
import json
import math
from functools import cached_property
from pathlib import Path

import numpy as np

from tests.nn import cases
from tests.references import comparison, descent, draws, functions, inputs, models, optimizers

FOLDER = Path(__file__).parent / "recorded"
ADVICE = "Run `python -m tests.references.record`, which needs PyTorch."


class Recording:
    """The results of a module's comparisons. `sources` are the other modules that they depend on.

    The file has all the numbers in one array and an index to it, since headers would outweigh them.
    """

    def __init__(self, module, *sources):
        self.comparisons = module.COMPARISONS
        self.path = FOLDER / f"{Path(module.__file__).stem}.npz"
        self.sources = [Path(each.__file__) for each in (module, *sources)]

    def digest(self):
        """Of the code that makes the inputs and calls PyTorch."""
        text = "".join(source.read_text("utf-8") for source in self.sources)
        return hashlib.sha256(text.encode()).hexdigest()

    def write(self, torch):
        values = []

        def entry(array):
            values.append(np.ravel(array).astype(float))
            return np.asarray(array).dtype.name, np.shape(array)

        results = {
            each.name: {label: list(map(entry, xs)) for label, xs in each.theirs(torch).items()}
            for each in self.comparisons
        }
        index = json.dumps(
            {"torch": torch.__version__, "digest": self.digest(), "results": results}
        )
        np.savez_compressed(self.path, index=index.encode(), values=np.concatenate(values))

    def _read(self, key):
        with np.load(self.path) as file:
            return file[key]

    @cached_property
    def _index(self):
        return json.loads(self._read("index").item())

    def is_current(self):
        names = [each.name for each in self.comparisons]
        return (
            self.path.exists()
            and self._index["digest"] == self.digest()
            and list(self._index["results"]) == names
        )

    @cached_property
    def results(self):
        """By the name of each comparison."""
        rest = self._read("values")

        def take(dtype, shape):
            nonlocal rest
            taken, rest = np.split(rest, [math.prod(shape)])
            return taken.reshape(shape).astype(dtype)

        return {
            name: {label: [take(*entry) for entry in entries] for label, entries in labels.items()}
            for name, labels in self._index["results"].items()
        }


RECORDINGS = [
    Recording(functions, cases, comparison, inputs),
    Recording(models, comparison, inputs),
    Recording(optimizers, descent, inputs),
    Recording(draws),
]
