"""`tf.train`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dlplugins.core.errors import ArgumentError, NonFiniteError
from dlplugins.graph.spec import Value
from dlplugins.ops.checks import guarded
from dlplugins.symbolic.shared import SharedVariable, add_update
from dlplugins.tf1.tensors import Tensor, Variable, in_order
from dlplugins.transforms.derivatives import jacobian

# Forward mode takes a pass for each parameter, and reverse mode costs about as much as this many.
MOST_FORWARD_PARAMETERS = 3


def gradients(cost: Value, variables: Sequence[Value], mode: str) -> list[Value]:
    """Those of the sum, if the cost is not a scalar."""
    found: list[Value] = jacobian(cost.sum(), list(variables), mode=mode, allow_unused=True)
    return found


class Descent(Tensor):
    """Running it takes a step, and gives None."""

    mode: str


class GradientDescentOptimizer:
    def __init__(self, learning_rate: ArrayLike | Tensor) -> None:
        self._learning_rate = learning_rate

    def minimize(
        self, loss: Tensor, var_list: Sequence[Variable] | None = None, mode: str | None = None
    ) -> Descent:
        """An operation that takes one step when it is run.

        `mode` is "forward" or "reverse". By default it is the cheaper for the number of parameters.
        """
        if var_list is None:
            var_list = [x for x in in_order([loss]) if isinstance(x, Variable) and x.trainable]
        if not var_list:
            raise ArgumentError("The loss depends on no trainable variable.")
        if mode is None:
            few = sum(each.shared.size for each in var_list) <= MOST_FORWARD_PARAMETERS
            mode = "forward" if few else "reverse"
        if mode not in ("forward", "reverse"):
            raise ArgumentError(f'`mode` must be "forward" or "reverse", not {mode!r}.')

        def descend(cost: Value, rate: Value, *variables: SharedVariable) -> None:
            for variable, gradient in zip(variables, gradients(cost, variables, mode), strict=True):
                moved = (variable - rate * gradient).astype(variable.dtype)
                text = f"The loss or the step of `{variable.name}` is not finite. Nothing changed."
                is_finite = np.isfinite(moved) & np.isfinite(cost).all()
                add_update(variable, guarded(moved, is_finite, error=NonFiniteError, message=text))

        operation = Descent(descend, loss, self._learning_rate, *var_list)
        operation.mode = mode
        return operation
