"""Inputs made by integer arithmetic, so that no release of NumPy changes them."""

import math

import numpy as np

_PRIME, _MULTIPLIER = 2**31 - 1, 48271


class Numbers:
    """Park and Miller's minimal standard generator."""

    def __init__(self):
        self._state = 123456789

    def _next(self):
        self._state = self._state * _MULTIPLIER % _PRIME
        return self._state

    def _means(self, shape, terms):
        totals = [sum(self._next() for _ in range(terms)) for _ in range(math.prod(shape))]
        return np.reshape(totals, shape) / (terms * _PRIME)

    def uniform(self, shape):
        """Strictly between 0 and 1."""
        return self._means(shape, 1)

    def normal(self, shape):
        """Nearly normal, with mean 0 and variance 1."""
        return 12 * self._means(shape, 12) - 6
