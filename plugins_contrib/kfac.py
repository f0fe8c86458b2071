"""K-FAC (Martens and Grosse, 2015; Grosse and Martens, 2016), on the empirical Fisher matrix."""

from typing import Any

import numpy as np

from dlplugins import Fraction, Positive, State, Value, Weights, cond, fusible
from plugins_contrib import kronecker
from plugins_contrib.kronecker import Kronecker, factor
from plugins_contrib.whole_batches import refuse_accumulation


class KFAC(Kronecker):
    """`a` and `s` are moving averages, by `kfac_beta`, over a layer's `n` rows of inputs `x` and of
    deltas `d`, from the step's own pass. `pi**2` is the ratio of their mean eigenvalues:

    a = average(x.T @ x / n)
    s = average(d.T @ d * n)
    m = beta1 * m + (1 - beta1) * g
    direction = inv(a + pi * sqrt(kfac_damping)) @ m @ inv(s + sqrt(kfac_damping) / pi)

    With `kfac_grafting`, that is scaled to the norm of Adam's direction, and so takes Adam's learning
    rates. It serves the real weights of `Dense`, of `x @ weight` and of convolutions of one group,
    outside `scan`, `cond`, `while_loop`, `vmap` and `recompute`. It leaves all others, and biases,
    to AdamW.
    """

    kfac_beta: Fraction = 0.95
    kfac_damping: Positive = 1e-3
    kfac_grafting: bool = True

    @fusible
    def deltas(self, loss: object, weights: Any) -> tuple[object, dict[Any, Value]]:
        refuse_accumulation(self, KFAC, "needs each layer's inputs")
        with self.linear_maps() as maps:
            found = super().deltas(loss, weights)
        uses: dict[Any, list[Any]] = {}
        for use in maps:
            if use.weight.hp is self and not use.weight.is_without(KFAC) and len(use.inputs):
                uses.setdefault(use.weight, []).append(use)
        for weight, own in uses.items():
            rows = sum(len(use.inputs) for use in own)
            sides = [([x.inputs for x in own], 1 / rows), ([x.deltas for x in own], rows)]
            fresh = 1 - self.kfac_beta
            weight.kfac_share = share = weight.kfac_share + fresh * (1 - weight.kfac_share)
            # A kernel has its outputs first.
            names = ("kfac_left", "kfac_right")[:: 1 if weight.ndim == 2 else -1]
            for name, (parts, scale) in zip(names, sides, strict=True):
                if (average := getattr(weight, name)).size:
                    wide = [x.astype(average.dtype) for x in parts]
                    observed = sum(x.T @ x for x in wide) * scale
                    moved = average + (fresh / share) * (observed - average)
                    setattr(weight, name, moved.astype(average.dtype))
        return found

    class Weight(Weights.Weight):
        kfac_updates = State(0)
        kfac_share = State(0.0)
        """The sum of the batches' weights in the averages. It stays 0 for a weight of no layer."""
        kfac_moment = State()
        kfac_left, kfac_right = factor(0), factor(1)
        kfac_left_inverse, kfac_right_inverse = factor(0), factor(1)

    class Optimizer(Weights.Optimizer):
        hp: "KFAC"

        @fusible
        def delta(self) -> Value:
            adam, weight, hp = super().delta(), self.weight, self.hp
            if not (weight.kfac_left.size or weight.kfac_right.size):
                return adam
            gradient = self.stage_input()

            def natural() -> Value:
                weight.kfac_moment = m = hp.beta1 * weight.kfac_moment + (1 - hp.beta1) * gradient
                kronecker.when_due(weight, weight.kfac_updates, self._invert)
                weight.kfac_updates += 1
                inverses = weight.kfac_left_inverse, weight.kfac_right_inverse
                x = kronecker.between(inverses[0], kronecker.as_matrix(m), inverses[1])
                return kronecker.grafted(x, adam) if hp.kfac_grafting else x.reshape(weight.shape)

            direction: Value = cond(weight.kfac_share > 0, natural, lambda: adam)
            return direction

        def _invert(self) -> None:
            weight, damping = self.weight, self.hp.kfac_damping
            factors = weight.kfac_left, weight.kfac_right
            means = [np.trace(x.astype(float)) / len(x) if x.size else 1.0 for x in factors]
            pi = np.sqrt(np.divide(means[0] + 1e-30, means[1] + 1e-30))
            shifts = [pi * damping**0.5, damping**0.5 / pi]
            is_pair = all(x.size for x in factors)
            weight.kfac_left_inverse, weight.kfac_right_inverse = map(
                _damped_inverse, factors, shifts if is_pair else [damping] * 2
            )


def _damped_inverse(x: Value, shift: Value | float) -> Value:
    if not x.size:
        return x
    wide = x.astype(float)
    # Any smaller shift might be lost in the rounding of the factor, and leave it singular.
    shift = np.maximum(shift, float(np.finfo(x.dtype).eps) * np.trace(wide))
    damped = wide + shift * np.eye(len(x))
    safe = np.where(np.isfinite(damped).all() & (shift > 0), damped, np.eye(len(x)))
    return np.linalg.inv(safe).astype(x.dtype)
