"""Checks derivatives against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dlplugins.builtins import Builtins
from dlplugins.core.errors import DLPluginsError
from dlplugins.core.factory import Factory
from dlplugins.core.trees import flatten_tree
from dlplugins.graph.arrays import Array, snapshot
from dlplugins.graph.node import Node
from dlplugins.transforms.derivatives import jvp, vjp

_STEP = 1e-5


class GradientMismatchError(DLPluginsError, AssertionError):
    """A derivative does not match finite differences."""


def check_gradients(
    fn: Callable[..., Any],
    *arrays: Any,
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
    operands = [hp.NDArrayWeight(x.astype(float)) if x.dtype.kind == "f" else x for x in given]
    weights = [operand for operand in operands if isinstance(operand, Node)]
    outputs = [
        x for x in flatten_tree(fn(*operands))[0] if isinstance(x, Node) and x.dtype.kind == "f"
    ]
    if not outputs:
        raise GradientMismatchError("The function gave no floating-point layer to differentiate.")
    _Checker(hp, weights, modes, (rtol, atol), seed).check(outputs, order, "")


class _Checker:
    def __init__(
        self,
        hp: Any,
        weights: list[Any],
        modes: Sequence[str],
        tolerances: tuple[float, float],
        seed: int,
    ) -> None:
        self._hp, self._weights, self._modes = hp, weights, modes
        self._rtol, self._atol = tolerances
        self._rng = np.random.default_rng(seed)

    def _predict(
        self, layers: list[Any], direction: Sequence[Array] = (), step: float = 0
    ) -> list[Array]:
        """With the weights moved along `direction`, and always with the same random draws."""
        originals = [weight.data for weight in self._weights]
        for weight, data, towards in zip(self._weights, originals, direction, strict=False):
            weight.data = data + step * towards
        self._hp.seed = self._hp.seed
        values: list[Array] = self._hp.predict(layers)
        for weight, data in zip(self._weights, originals, strict=True):
            weight.data = data
        return values

    def check(self, outputs: list[Any], order: int, inner: str) -> None:
        direction = [self._rng.normal(size=weight.shape) for weight in self._weights]
        samples = [self._predict(outputs, direction, count * _STEP) for count in (-2, -1, 1, 2)]
        slopes = [
            (8 * (c - b) - (d - a)) / (12 * _STEP) for a, b, c, d in zip(*samples, strict=True)
        ]
        for mode in self._modes:
            title = f"{mode} mode{inner}"
            if mode == "forward":
                derivatives = jvp(outputs, self._weights, direction, allow_unused=True)
                pairs = list(zip(self._predict(derivatives), slopes, strict=True))
            else:
                deltas = [self._rng.normal(size=output.shape) for output in outputs]
                derivatives = vjp(outputs, self._weights, deltas, allow_unused=True)
                pairs = [(_dot(self._predict(derivatives), direction), _dot(deltas, slopes))]
            for found, expected in pairs:
                limit = self._atol + self._rtol * np.max(np.abs(expected), initial=0)
                if not np.all(np.abs(found - expected) <= limit):
                    raise GradientMismatchError(
                        f"In {title} it gives {found}, but finite differences give {expected}."
                    )
            if order > 1:
                self.check(derivatives, order - 1, f" over {title}")


def _dot(left: Sequence[Array], right: Sequence[Array]) -> Any:
    return sum(np.vdot(a, b) for a, b in zip(left, right, strict=True))
