"""The functions of `nn` beside PyTorch's, in values and gradients."""

import math

import numpy as np

from dlplugins import nn
from tests.helpers import context
from tests.nn.cases import FAMILIES
from tests.references.comparison import Comparison, ours_with_gradients, theirs_with_gradients


def family(name, cases):
    """One program for all its cases, since compiling is what takes the time."""
    labelled = {f"{at}: {case.name}": case for at, case in enumerate(cases)}

    def ours(machine):
        hp, layers = context(machine=machine, dtype=np.float64), {}
        for label, case in labelled.items():
            inputs = [hp.constant(x) for x in case.arrays]
            varying = [x for x in inputs if x.dtype == float]
            layers[label] = ours_with_gradients([case.ours(*inputs)], varying)
        found = hp.predict(layers)
        # The first result is that on plain arrays.
        return {label: [case.ours(*case.arrays), *found[label]] for label, case in labelled.items()}

    def theirs(torch):
        results = {}
        for label, case in labelled.items():
            tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in case.arrays]
            varying = [x for x in tensors if x.requires_grad]
            arrays = theirs_with_gradients(torch, [case.theirs(torch, *tensors)], varying)
            results[label] = [arrays[0], *arrays]
        return results

    return Comparison(name, ours, theirs)


def resizing(name, results, atol):
    """`results` takes a function that interpolates arrays."""

    def theirs(torch):
        interpolate = torch.nn.functional.interpolate
        return results(lambda x, **options: interpolate(torch.tensor(x), **options).numpy())

    return Comparison(name, lambda machine: results(nn.interpolate), theirs, rtol=0, atol=atol)


def lines_at_any_size(mode):
    resizings = [{"size": n} for n in range(1, 50)] + [{"scale_factor": s} for s in (1.1, 1.7, 2.1)]

    def results(interpolate):
        lines = (np.arange(length, dtype=np.float32)[None, None] for length in (2, 6, 7, 14, 26))
        return {
            f"length {x.size}": [interpolate(x, mode=mode, **options) for options in resizings]
            for x in lines
        }

    return resizing(f"{mode} places at any size", results, atol=1e-4)


def pixels_at_fractional_scales(space):
    scales = (0.7, 1.01, 1.1, 1.5, 2.01, 2.1, (3.0, 1.15, 2.05)[: len(space)])

    def steps(picked):
        """From pixel to pixel. They lose nothing, and their recording is far smaller."""
        return np.diff(picked.ravel(), prepend=np.float32(0)).reshape(picked.shape)

    def results(interpolate):
        x = np.arange(2 * math.prod(space), dtype=np.float32).reshape(1, 2, *space)
        return {f"scale {s}": [steps(interpolate(x, scale_factor=s))] for s in scales}

    return resizing(f"nearest pixels of {space}", results, atol=0)


COMPARISONS = [
    *(family(name, cases) for name, cases in FAMILIES.items()),
    *map(lines_at_any_size, ("nearest", "linear")),
    *map(pixels_at_fractional_scales, [(5, 7), (32, 32), (32, 33), (90, 70), (3, 5, 7)]),
]
