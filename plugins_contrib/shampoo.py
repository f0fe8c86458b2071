"""Shampoo (Gupta et al., 2018), with the moving averages and grafting of Anil et al. (2020)."""

import numpy as np

from dlplugins import Fraction, Positive, State, Value, Weights, fusible
from plugins_contrib import kronecker
from plugins_contrib.kronecker import Kronecker, factor


class Shampoo(Kronecker):
    """For a matrix with gradient `g`, where `root(x) = (x / trace(x) + shampoo_epsilon) ** -0.25`
    on the eigenvalues:

    m = beta1 * m + (1 - beta1) * g
    left = shampoo_beta * left + (1 - shampoo_beta) * g @ g.T
    right = shampoo_beta * right + (1 - shampoo_beta) * g.T @ g
    direction = root(left) @ m @ root(right), scaled to the norm of Adam's

    So it takes Adam's learning rates. With a factor on one side only, the power is -0.5.
    """

    shampoo_beta: Fraction = 0.99
    shampoo_epsilon: Positive = 1e-6

    class Weight(Weights.Weight):
        shampoo_updates = State(0)
        shampoo_moment = State()
        shampoo_left, shampoo_right = factor(0), factor(1)
        shampoo_left_root, shampoo_right_root = factor(0), factor(1)

    class Optimizer(Weights.Optimizer):
        hp: "Shampoo"

        @fusible
        def delta(self) -> Value:
            adam, weight, hp = super().delta(), self.weight, self.hp
            factors = weight.shampoo_left, weight.shampoo_right
            if not (count := sum(x.size > 0 for x in factors)):
                return adam
            gradient, stack = self.stage_input(), kronecker.stack_for(weight, *factors)
            weight.shampoo_moment = m = hp.beta1 * weight.shampoo_moment + (1 - hp.beta1) * gradient
            left, right = kronecker.gathered(*factors, stack.as_matrices(gradient), hp.shampoo_beta)
            weight.shampoo_left, weight.shampoo_right = left, right

            def root(x: Value) -> Value:
                if not x.size:
                    return x
                values, vectors = np.linalg.eigh(kronecker.with_unit_trace(x))
                powers = (np.maximum(values, 0) + hp.shampoo_epsilon) ** (-0.5 / count)
                found: Value = (vectors * powers[..., None, :]) @ vectors.mT
                return found

            def refresh() -> None:
                weight.shampoo_left_root, weight.shampoo_right_root = root(left), root(right)

            kronecker.when_due(weight, weight.shampoo_updates, refresh)
            weight.shampoo_updates += 1
            roots = weight.shampoo_left_root, weight.shampoo_right_root
            direction = kronecker.between(roots[0], stack.as_matrices(m), roots[1])
            return stack.as_weight(kronecker.grafted(direction, stack.as_matrices(adam)))
