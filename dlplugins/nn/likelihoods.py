"""Negative log-likelihoods of a target, under a distribution that a model predicts."""

import math

import numpy as np

from dlplugins.core.errors import ArgumentError, ShapeError
from dlplugins.graph.op import as_value
from dlplugins.nn.losses import Reduction, paired, reduced
from dlplugins.ops.checks import guarded
from dlplugins.ops.elementwise import cast, stop_gradient
from dlplugins.plugins.differentiable import Data, Output

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


def poisson_nll_loss(
    input: Data,
    target: Data,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: Reduction = "mean",
) -> Output:
    """`rate - target * log(rate)`, for an input of the rate or of its logarithm.

    `full` adds Stirling's approximation of `log(target!)`.
    """
    x, y = paired("poisson_nll_loss", input, target)
    losses = np.exp(x) - y * x if log_input else x - y * np.log(x + eps)
    if full:
        large = np.where(y > 1, y, 1)
        stirling = (large + 0.5) * np.log(large) - large + _HALF_LOG_TAU
        losses = losses + np.where(y > 1, stirling, 0)
    return reduced(losses, reduction)


def gaussian_nll_loss(
    input: Data,
    target: Data,
    var: Data,
    full: bool = False,
    eps: float = 1e-6,
    reduction: Reduction = "mean",
) -> Output:
    """`(log(var) + (input - target) ** 2 / var) / 2`. `full` adds the constant term.

    `var` is one number, or has the input's shape, perhaps with axes of 1 or without the last.
    """
    x, y = paired("gaussian_nll_loss", input, target)
    given = cast(as_value(var), x.dtype)
    spread = given[..., None] if given.ndim and given.shape == x.shape[:-1] else given
    pairs = zip(spread.shape, x.shape, strict=False)
    if spread.ndim not in (0, x.ndim) or any(n not in (1, m) for n, m in pairs):
        raise ShapeError(
            f"The `var` of gaussian_nll_loss must be one number, or have the input's shape {x.shape}, "
            f"perhaps with axes of 1 or without the last, not {given.shape}."
        )
    message = "The `var` of gaussian_nll_loss cannot be negative. Pass it through `nn.softplus`."
    spread = guarded(spread, ~(spread < 0), error=ArgumentError, message=message)
    # A variance under `eps` is raised to it but keeps its slope, so that it can grow again.
    spread = np.where(spread < eps, spread - stop_gradient(spread) + eps, spread)
    losses = 0.5 * (np.log(spread) + np.square(x - y) / spread)
    return reduced(losses + _HALF_LOG_TAU if full else losses, reduction)
