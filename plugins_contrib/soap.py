"""SOAP (Vyas et al., 2024): Adam in the eigenvectors of Shampoo's factors."""

import numpy as np

from dlplugins import Fraction, NonNegative, State, Value, Weights, fusible
from plugins_contrib import kronecker
from plugins_contrib.kronecker import Kronecker, between, factor

_TIE_BREAK = 1e-6


def _eigenvectors(x: Value) -> Value:
    """Rounding must choose neither among equal eigenvalues, nor the signs: each machine has its own."""
    if not x.size:
        return x
    ramp = np.linspace(1, 2, x.shape[-1], dtype=x.dtype)
    vectors = np.linalg.eigh(kronecker.with_unit_trace(x) + np.diag(_TIE_BREAK * ramp))[1]
    return np.where(np.sqrt(ramp)[None] @ vectors < 0, -vectors, vectors)


class SOAP(Kronecker):
    """With `p` and `q` the eigenvectors of `left` and `right`, at a matrix's `t`-th move:

    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * (p.T @ g @ q)**2
    direction = p @ ((p.T @ m @ q) / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + epsilon)) @ q.T
    left = beta2 * left + (1 - beta2) * g @ g.T
    right = beta2 * right + (1 - beta2) * g.T @ g

    A matrix's first gradient only starts its factors. `eigh` finds the eigenvectors each time.
    """

    learning_rate: NonNegative = 3e-3
    beta1: Fraction = 0.95
    beta2: Fraction = 0.95

    class Weight(Weights.Weight):
        soap_updates = State(0)
        soap_first_moment, soap_second_moment = State(), State()
        soap_left, soap_right = factor(0), factor(1)
        soap_left_basis, soap_right_basis = factor(0), factor(1)

    class Optimizer(Weights.Optimizer):
        hp: "SOAP"

        @fusible
        def delta(self) -> Value:
            weight, beta1, beta2 = self.weight, self.hp.beta1, self.hp.beta2
            if not (weight.soap_left.size or weight.soap_right.size):
                return super().delta()
            stack = kronecker.stack_for(weight, weight.soap_left, weight.soap_right)
            gradient, t = stack.as_matrices(self.stage_input()), weight.soap_updates
            p, q = weight.soap_left_basis, weight.soap_right_basis
            g = np.where(t > 0, gradient, 0)
            m = beta1 * stack.as_matrices(weight.soap_first_moment) + (1 - beta1) * g
            v = beta2 * stack.as_matrices(weight.soap_second_moment)
            v = v + (1 - beta2) * np.square(between(p.mT, g, q))
            weight.soap_first_moment = stack.as_weight(m)
            weight.soap_second_moment = stack.as_weight(v)
            moves = t + (t == 0) * 1
            root = np.multiply((1 - beta2**moves) ** 0.5, 1.0).astype(m.dtype)
            correction = np.multiply(1 / (1 - beta1**moves), root).astype(m.dtype)
            size = np.sqrt(v) + self.hp.epsilon * root
            scaled = between(p.mT, m, q) * correction / np.where(size > 0, size, 1)
            direction = stack.as_weight(between(p, scaled, q.mT))

            left, right = kronecker.gathered(weight.soap_left, weight.soap_right, gradient, beta2)
            weight.soap_left, weight.soap_right, weight.soap_updates = left, right, t + 1

            def refresh() -> None:
                weight.soap_left_basis = _eigenvectors(left)
                weight.soap_right_basis = _eigenvectors(right)

            kronecker.when_due(weight, t, refresh)
            return direction
