"""Muon (Jordan et al., 2024), which orthogonalises the momentum of each matrix."""

from typing import Any, Literal

import numpy as np

from dlplugins import (
    CompositionError,
    Count,
    Cuda,
    Fraction,
    Models,
    NonNegative,
    Positive,
    State,
    Value,
    Weights,
    fusible,
    to_bfloat16,
)
from plugins_contrib.learning_rate import LearningRate
from plugins_contrib.stacks import Stack, Stacks, norms
from plugins_contrib.weight_decay import WeightDecay

_DEFAULT_DECAY = 0.1
_LONGEST_RUN = 3
"""Each step multiplies the rounding error of `x.T @ x` by up to 12, until that is taken anew."""


class Muon(LearningRate, WeightDecay, Stacks):
    """As `torch.optim.Muon`, but in the weight's own precision. For a matrix with gradient `g`:

    m = muon_momentum * m + (1 - muon_momentum) * g
    x = muon_momentum * m + (1 - muon_momentum) * g if muon_nesterov else m
    x = x / max(norm(x), muon_epsilon)
    x = a * x + (b * x @ x.T + c * (x @ x.T) @ (x @ x.T)) @ x, muon_steps times
    direction = x * sqrt(max(1, outputs / inputs)) + weight_decay * weight

    With `muon_scaling="match_rms_adamw"`, the factor is `0.2 * sqrt(max(outputs, inputs))`. A matrix
    is taken as (inputs, outputs), like `Dense.weight`; an `Embedding`'s is as in PyTorch. Any other
    weight, such as a bias or a convolution's kernel, is left to the optimizer listed before Muon.
    Unless `weight_decay` is given, it is 0.1 for Muon's matrices, and that optimizer's own for the rest.
    The default rate is PyTorch's, and slow on small networks: try 0.02. For a complex matrix,
    `x.T` is the conjugate transpose. With `muon_bfloat16`, the products for a float32 matrix take
    bfloat16 factors, as PyTorch's do, which is quicker on a processor that multiplies them.
    """

    learning_rate: NonNegative = 1e-3
    weight_decay: NonNegative | None = None  # type: ignore[assignment]
    muon_momentum: Fraction = 0.95
    muon_nesterov: bool = True
    muon_steps: Count = 5
    muon_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    muon_epsilon: Positive = 1e-7
    muon_scaling: Literal["original", "match_rms_adamw"] = "original"
    muon_bfloat16: bool = False

    def __init__(self) -> None:
        if self.muon_bfloat16 and isinstance(self, Cuda):
            raise CompositionError("`muon_bfloat16` has no code for a GPU. Leave out it or `Cuda`.")

    class Weight(Weights.Weight):
        muon_buffer = State()
        is_table = False

    class Embedding(Models.Embedding):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            vars(self.weight)["is_table"] = True

    class Optimizer(WeightDecay.Optimizer):
        hp: "Muon"

        @fusible
        def delta(self) -> Value:
            weight, hp = self.weight, self.hp
            if not self._is_matrix() or not weight.size:
                return super().delta()
            gradient, kept = self.stage_input(), hp.muon_momentum
            weight.muon_buffer = m = kept * weight.muon_buffer + (1 - kept) * gradient
            x, stack = kept * m + (1 - kept) * gradient if hp.muon_nesterov else m, Stack(weight)
            x = stack.as_weight(self._orthogonalised(stack.as_matrices(x)))
            is_table = weight.is_table or (stack.members and hp.role_of(weight).is_table)
            inputs, outputs = stack.shape[1::-1] if is_table else stack.shape[:2]
            if hp.muon_scaling == "original":
                direction: Value = x * max(1, outputs / inputs) ** 0.5
            else:
                direction = x * (0.2 * max(outputs, inputs) ** 0.5)
            return direction if self.is_decay_decoupled() else direction + self.decay()

        def decay_rate(self) -> float:
            is_default = self.hp.weight_decay is None and self._is_matrix()
            return _DEFAULT_DECAY if is_default else super().decay_rate()

        def _is_matrix(self) -> bool:
            return bool(Stack(self.weight).ndim == 2)

        def _orthogonalised(self, x: Any) -> Any:
            def adjoint(x: Any) -> Any:
                """Only half of a matrix's product with this is computed."""
                return x.mT.conj() if self.weight.is_complex else x.mT

            def polynomial(gram: Any) -> Any:
                return b * gram + c * ((rounded := factor(gram)) @ adjoint(rounded))

            a, b, c = self.hp.muon_coefficients
            x = x * (1 / np.maximum(norms(x), self.hp.muon_epsilon)).astype(x.dtype)
            x = x[..., ::2] + 1j * x[..., 1::2] if self.weight.is_complex else x
            is_tall, steps = x.shape[-2] > x.shape[-1], self.hp.muon_steps
            is_rounded = self.hp.muon_bfloat16 and x.dtype == np.float32
            factor = to_bfloat16 if is_rounded else lambda x: x
            # On a long matrix it is cheaper to gather a few steps into one small factor.
            is_long = max(x.shape[-2:]) > 1.5 * min(x.shape[-2:])
            run = _LONGEST_RUN if is_long and not is_rounded else 1
            for done in range(0, steps, run):
                y = factor(x)
                gram = adjoint(y) @ y if is_tall else y @ adjoint(y)
                # A step's factor is `a * I + change`, and the run's is `scale * I + whole`.
                scale, whole = a, (change := polynomial(gram))
                for _ in range(1, min(run, steps - done)):
                    half = a * gram + change @ gram
                    change = polynomial(gram := a * half + half @ change)
                    scale, whole = scale * a, a * whole + scale * change + whole @ change
                x = scale * x + (y @ factor(whole) if is_tall else factor(whole) @ y)
            return np.stack([x.real, x.imag], -1) if self.weight.is_complex else x
