"""Checks derivatives against finite differences."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dlplugins.builtins import Builtins
from dlplugins.core.errors import DLPluginsError
from dlplugins.core.factory import Factory
from dlplugins.core.trees import flatten_tree
from dlplugins.graph.arrays import Array, snapshot
from dlplugins.graph.node import Node
from dlplugins.graph.spec import Value
from dlplugins.transforms.derivatives import jvp, vjp

_STEP = 1e-5
Layers = Sequence[Value]


class GradientMismatchError(DLPluginsError, AssertionError):
    """A derivative does not match finite differences."""


def check_gradients(
    fn: Callable[..., object],
    *arrays: ArrayLike,
    order: int = 2,
    modes: Sequence[str] = ("reverse", "forward"),
    machine: str = "numpy",
    rtol: float = 1e-5,
    atol: float = 1e-7,
    seed: int = 0,
) -> None:
    """Raises unless the derivatives of `fn(*arrays)` match central differences, in float64.

    It checks each mode along a random direction, then each mode over each of those, up to `order`.
    `fn` may return a tree. Integer and boolean arrays are passed on as they are.
    """
    hp = Factory(Builtins).new(machine=machine, dtype=np.float64, seed=seed)
    given = [np.asarray(snapshot(array)) for array in arrays]
    widest = {"f": np.float64, "c": np.complex128}
    operands = [
        hp.NDArrayWeight(x.astype(widest[k])) if (k := x.dtype.kind) in widest else x for x in given
    ]
    weights = [operand for operand in operands if isinstance(operand, hp.Weight)]
    leaves, _ = flatten_tree(fn(*operands))
    outputs = [x for x in leaves if isinstance(x, Node) and x.dtype.kind in widest]
    if not outputs:
        raise GradientMismatchError("The function gave no floating-point layer to differentiate.")
    _Checker(hp, weights, modes, rtol, atol, np.random.default_rng(seed)).check(outputs, order, "")


class _Checker(NamedTuple):
    hp: Builtins
    weights: Sequence[Builtins.NDArrayWeight[Array]]
    modes: Sequence[str]
    rtol: float
    atol: float
    rng: np.random.Generator

    def _predict(self, layers: Layers, way: Sequence[Array] = (), step: float = 0) -> list[Array]:
        """With the weights moved along `way`, and always with the same random draws."""
        originals = [weight.data for weight in self.weights]
        for weight, data, towards in zip(self.weights, originals, way, strict=False):
            weight.data = data + step * towards
        self.hp.seed = self.hp.seed
        values: list[Array] = self.hp.predict(layers)
        for weight, data in zip(self.weights, originals, strict=True):
            weight.data = data
        return values

    def _random_like(self, layer: Value) -> Array:
        drawn = self.rng.normal(size=layer.shape)
        return drawn + 1j * self.rng.normal(size=layer.shape) if layer.dtype.kind == "c" else drawn

    def check(self, outputs: Layers, order: int, inner: str) -> None:
        direction = list(map(self._random_like, self.weights))
        samples = [self._predict(outputs, direction, count * _STEP) for count in (-2, -1, 1, 2)]
        slopes = list(map(lambda a, b, c, d: (8 * (c - b) - (d - a)) / (12 * _STEP), *samples))
        for mode in self.modes:
            title = f"{mode} mode{inner}"
            if mode == "forward":
                derivatives = jvp(outputs, self.weights, direction, allow_unused=True)
                pairs = list(zip(self._predict(derivatives), slopes, strict=True))
            else:
                deltas = list(map(self._random_like, outputs))
                derivatives = vjp(outputs, self.weights, deltas, allow_unused=True)
                pairs = [(_dot(self._predict(derivatives), direction), _dot(deltas, slopes))]
            for found, expected in pairs:
                limit = self.atol + self.rtol * np.max(np.abs(expected), initial=0)
                if not np.all(np.abs(found - expected) <= limit):
                    raise GradientMismatchError(
                        f"In {title} it gives {found}, but finite differences give {expected}."
                    )
            if order > 1:
                self.check(derivatives, order - 1, f" over {title}")


def _dot(left: Sequence[Array], right: Sequence[Array]) -> Array:
    return np.asarray(sum(np.vdot(a, b).real for a, b in zip(left, right, strict=True)))
