"""Prints the rounding errors that docs/guarantees.md lists. It needs PyTorch."""

import os

import numpy as np
import torch

from tests.compiler.kernels import winograd_if
from tests.helpers import context, natively
from tests.nn.test_large_convolutions import convolved


def by_torch(arrays, dtype):
    x, kernel, delta = (torch.tensor(each, dtype=dtype, requires_grad=True) for each in arrays)
    out = torch.nn.functional.conv2d(x, kernel, padding=1)
    return [each.detach().numpy() for each in (out, *torch.autograd.grad(out, [x, kernel], delta))]


def report(channels, side):
    rng, shape = np.random.default_rng(0), (8, channels, side, side)
    x, kernel = rng.normal(size=shape).clip(0), rng.normal(size=(channels, channels, 3, 3))
    arrays = [each.astype(np.float32) for each in (x, kernel, rng.normal(size=shape))]
    exact, found = by_torch(arrays, torch.float64), {}
    for name in ("Winograd", "direct"):
        with winograd_if(name == "Winograd"):
            found[name] = natively(hp := context(), convolved(hp, *arrays))
    found["PyTorch"] = by_torch(arrays, torch.float32)
    for name, results in found.items():
        pairs = zip(results, exact, strict=True)
        print(shape, name, *(f"{abs(a - b).max() / np.sqrt(np.mean(b * b)):.1e}" for a, b in pairs))


if __name__ == "__main__":
    os.environ["DLPLUGINS_CACHE_DIR"] = ""  # Its key does not tell the two kernels apart.
    torch.set_num_threads(1)
    report(64, 56)
    report(256, 14)
