"""One computation, done by dlplugins and by a reference."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dlplugins import vjp


class Comparison(NamedTuple):
    """Each side gives its results as a dictionary, from labels to lists of arrays."""

    name: str
    ours: Callable
    """Takes the machine."""
    theirs: Callable
    """Takes `torch`, unless it is a formula in NumPy."""
    subjects: tuple = ()
    """The names of the models, plugins or initialisers that it is the reference of."""
    rtol: float = 1e-8
    atol: float = 1e-8

    def assert_close(self, found, expected):
        assert list(found) == list(expected) != []
        for label, arrays in expected.items():
            assert len(found[label]) == len(arrays) > 0, label
            for at, (ours, theirs) in enumerate(zip(found[label], arrays, strict=True)):
                np.testing.assert_allclose(
                    ours,
                    theirs,
                    self.rtol,
                    self.atol,
                    equal_nan=False,
                    err_msg=f"{label}, array {at}",
                    strict=True,
                )


def mix(shape):
    """Unequal deltas for an output."""
    return np.cos(np.arange(math.prod(shape))).reshape(shape)


def ours_with_gradients(outputs, inputs):
    return [*outputs, *vjp(outputs, inputs, [mix(each.shape) for each in outputs])]


def theirs_with_gradients(torch, outputs, inputs):
    deltas = [torch.tensor(mix(each.shape)) for each in outputs]
    return [x.detach().numpy() for x in (*outputs, *torch.autograd.grad(outputs, inputs, deltas))]
