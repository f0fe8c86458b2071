"""K-FAC (Martens and Grosse, 2015; Grosse and Martens, 2016), on the empirical Fisher matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dlplugins import Fraction, Positive, State, UnsupportedError, Value, Weights, cond, fusible
from plugins_contrib import kronecker
from plugins_contrib.kronecker import Kronecker, factor
from plugins_contrib.stacks import Stack, member_axes
from plugins_contrib.whole_batches import refuse_accumulation


class KFAC(Kronecker):
    """`a` and `s` are moving averages, by `kfac_beta`, over a layer's `n` rows of inputs `x` and of
    deltas `d`, from the step's own pass. `pi**2` is the ratio of their mean eigenvalues:

    a = average(x.T @ x / n)
    s = average(d.T @ d * n)
    m = beta1 * m + (1 - beta1) * g
    direction = inv(a + pi * sqrt(kfac_damping)) @ m @ inv(s + sqrt(kfac_damping) / pi)

    With `kfac_grafting`, that is scaled to the norm of Adam's direction, and so takes Adam's learning
    rates. It serves each weight that a matrix product or a convolution of one group applies, in loops,
    branches and maps too. Biases, tables, other kernels and weights that a layer's matrix is only
    computed from are left to AdamW. It refuses a layer whose inputs it cannot have, such as a
    complex one.
    """

    kfac_beta: Fraction = 0.95
    kfac_damping: Positive = 1e-3
    kfac_grafting: bool = True

    @fusible
    def deltas(self, loss: object, weights: Any) -> tuple[object, dict[Any, Value]]:
        refuse_accumulation(self, KFAC, "needs each layer's inputs")

        def is_own(weight: Any) -> bool:
            return weight.hp is self and not weight.is_without(KFAC)

        with self.linear_maps(lambda w: member_axes(w) if is_own(w) else ()) as maps:
            found = super().deltas(loss, weights)
        for weight in filter(is_own, maps.missed):
            raise UnsupportedError(
                f"KFAC cannot find the factors of `{weight.name}`: {maps.missed[weight]}. "
                "To leave it to AdamW, write `hp.group(weight, without=[KFAC])`."
            )
        uses: dict[Any, list[Any]] = {}
        for use in maps:
            if is_own(use.weight) and use.inputs.size:
                uses.setdefault(use.weight, []).append(use)
        for weight, own in uses.items():
            self._gather(weight, own)
        return found

    def _gather(self, weight: Any, uses: Sequence[Any]) -> None:
        count = sum(use.count for use in uses)
        fresh = np.where(count > 0, 1 - self.kfac_beta, 0.0)
        weight.kfac_share = share = weight.kfac_share + fresh * (1 - weight.kfac_share)
        rate = (fresh / np.where(share > 0, share, 1))[..., None, None]
        rows = np.maximum(count, 1)[..., None, None]
        for name, is_right in (("kfac_left", False), ("kfac_right", True)):
            if (average := getattr(weight, name)).size:
                observed = 0
                for is_of_inputs, scale in ((True, 1 / rows), (False, rows)):
                    own = [x for x in uses if (x.is_transposed == is_right) == is_of_inputs]
                    wide = [
                        (x.inputs if is_of_inputs else x.deltas).astype(average.dtype) for x in own
                    ]
                    if wide:
                        observed += sum(x.mT @ x for x in wide) * scale.astype(average.dtype)
                setattr(weight, name, average + rate.astype(average.dtype) * (observed - average))

    class Weight(Weights.Weight):
        kfac_updates = State(0)
        kfac_share = State(lambda weight: np.zeros(Stack(weight).members))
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
            stack = kronecker.stack_for(weight, weight.kfac_left, weight.kfac_right)

            def natural() -> Value:
                weight.kfac_moment = m = hp.beta1 * weight.kfac_moment + (1 - hp.beta1) * gradient
                kronecker.when_due(weight, weight.kfac_updates, self._invert)
                weight.kfac_updates += 1
                inverses = weight.kfac_left_inverse, weight.kfac_right_inverse
                x = kronecker.between(inverses[0], stack.as_matrices(m), inverses[1])
                onto = stack.as_matrices(adam)
                return stack.as_weight(kronecker.grafted(x, onto) if hp.kfac_grafting else x)

            direction: Value = cond(np.any(weight.kfac_share > 0), natural, lambda: adam)
            return direction

        def _invert(self) -> None:
            weight, damping = self.weight, self.hp.kfac_damping
            factors = weight.kfac_left, weight.kfac_right
            means = [kronecker.traces(x) / x.shape[-1] if x.size else 1.0 for x in factors]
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
    shift = np.maximum(shift, float(np.finfo(x.dtype).eps) * kronecker.traces(x))
    damped = wide + shift * (eye := np.eye(x.shape[-1]))
    safe = np.where(np.isfinite(damped).all((-2, -1), keepdims=True) & (shift > 0), damped, eye)
    return np.linalg.inv(safe).astype(x.dtype)
