"""Penalties on the size of weights, as terms of the gradient."""

import numpy as np

from dlplugins import NonNegative, Value, Weights, fusible


class L1(Weights):
    """`gradient + l1 * sign(weight)`: the penalty `l1 * sum(abs(weight))`."""

    l1: NonNegative

    class Optimizer(Weights.Optimizer):
        hp: "L1"
        stage = "gradient"

        @fusible
        def delta(self) -> Value:
            penalised: Value = super().delta() + self.hp.l1 * np.sign(self.weight.data)
            return penalised


class L2(Weights):
    """`gradient + l2 * weight`: the penalty `l2 / 2 * sum(weight**2)`."""

    l2: NonNegative

    class Optimizer(Weights.Optimizer):
        hp: "L2"
        stage = "gradient"

        @fusible
        def delta(self) -> Value:
            penalised: Value = super().delta() + self.hp.l2 * self.weight.data
            return penalised
