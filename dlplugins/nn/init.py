"""Initialisers, for `hp.weight(shape, initialiser)` and for models' `init`.

Each is a function of a generator, a shape, and the fans: how many inputs reach each output, and
how many outputs each input reaches.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import Shape

Fans = tuple[int, int]
Initialiser = Callable[["np.random.Generator", Shape, Fans], Array]


def fans_of(shape: Shape) -> Fans:
    """A matrix is (inputs, outputs), and a kernel is (outputs, inputs, ...)."""
    if len(shape) > 2:
        window = math.prod(shape[2:])
        return shape[1] * window, shape[0] * window
    return (shape[0], shape[-1]) if shape else (1, 1)


def constant(value: float = 0.0) -> Initialiser:
    return lambda rng, shape, fans: np.full(shape, value, float)


def uniform(low: float = -1.0, high: float = 1.0) -> Initialiser:
    return lambda rng, shape, fans: rng.uniform(low, high, shape)


def normal(mean: float = 0.0, std: float = 1.0) -> Initialiser:
    return lambda rng, shape, fans: rng.normal(mean, std, shape)


def _within(rng: "np.random.Generator", count: int, low: float, high: float) -> Array:
    """Up to `count` standard normal numbers between the bounds, of which `high` is further out."""
    if math.erf(high / math.sqrt(2)) - math.erf(low / math.sqrt(2)) > 0.5:
        drawn = rng.normal(size=count)
        return drawn[(low <= drawn) & (drawn <= high)]
    # Few normal numbers would fall there, so exponential ones are thinned (Robert, 1995).
    rate = (low + math.hypot(low, 2)) / 2
    drawn = low - np.log1p(rng.random(count) * math.expm1(rate * (low - high))) / rate
    return drawn[rng.random(count) < np.exp(-0.5 * (drawn - rate) ** 2)]


def truncated_normal(
    mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Initialiser:
    """Normal numbers from `a` to `b`. As in PyTorch, those are values, and not multiples of `std`."""
    if not (0 < std < math.inf and a < b and math.isfinite(mean)):
        raise ArgumentError(
            "truncated_normal needs a finite `mean`, a positive `std` and `a` below `b`, not "
            f"mean={mean}, std={std}, a={a} and b={b}."
        )
    scale = -std if mean - a > b - mean else std
    low, high = sorted([(a - mean) / scale, (b - mean) / scale])

    def draw(rng: "np.random.Generator", shape: Shape, fans: Fans) -> Array:
        kept = np.empty(0)
        while missing := math.prod(shape) - len(kept):
            kept = np.concatenate([kept, _within(rng, missing, low, high)])
        return np.clip(mean + scale * kept, a, b).reshape(shape)

    return draw


@dataclass(frozen=True)
class _Scaled:
    variance: Callable[[int, int], float]
    is_normal: bool

    def __call__(self, gain: float = 1.0) -> Initialiser:
        def draw(rng: "np.random.Generator", shape: Shape, fans: Fans) -> Array:
            std = gain * math.sqrt(self.variance(max(fans[0], 1), fans[1]))
            bound = math.sqrt(3) * std
            return (normal(0, std) if self.is_normal else uniform(-bound, bound))(rng, shape, fans)

        return draw


def _both(variance: Callable[[int, int], float]) -> tuple[_Scaled, _Scaled]:
    return _Scaled(variance, is_normal=False), _Scaled(variance, is_normal=True)


glorot_uniform, glorot_normal = _both(lambda inputs, outputs: 2 / (inputs + outputs))
he_uniform, he_normal = _both(lambda inputs, outputs: 2 / inputs)
lecun_uniform, lecun_normal = _both(lambda inputs, outputs: 1 / inputs)


def orthogonal(gain: float = 1.0) -> Initialiser:
    """Orthonormal rows or columns, whichever are fewer. Axes after the first count as one."""

    def draw(rng: "np.random.Generator", shape: Shape, fans: Fans) -> Array:
        if len(shape) < 2:
            raise ShapeError(
                f"An orthogonal weight needs at least two axes, not the shape {shape}."
            )
        rows, columns = shape[0], math.prod(shape[1:])
        q, r = np.linalg.qr(rng.normal(size=(max(rows, columns), min(rows, columns))))
        q = q * np.sign(np.diagonal(r))  # Otherwise QR's own convention would bias the signs.
        return np.reshape(gain * (q if rows >= columns else q.T), shape)

    return draw
