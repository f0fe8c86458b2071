"""What the special functions are built from. Each computes all its pieces, and then chooses one."""

from collections.abc import Sequence

import numpy as np

from dlplugins.graph.op_types import Composite, Rule
from dlplugins.graph.spec import Value
from dlplugins.ops.coefficients import FITS
from dlplugins.ops.elementwise import chain


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The coefficients start at the constant term."""
    total = np.asarray(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def fitted(name: str, x: Value) -> Value:
    """One of `FITS`, as precise as the dtype of `x`."""
    above, below = FITS[name, 8 * x.dtype.itemsize]
    return polynomial(x, above) / polynomial(x, below) if below[1:] else polynomial(x, above)


def piecewise(function: Rule) -> Composite:
    """A composite that does not warn of the pieces that it drops."""
    op = Composite(function)
    op.interpreted(np.errstate(all="ignore")(function))
    return op


def set_slope(op: Composite, slope: Rule) -> None:
    """For a function of one operand. `slope` takes it, the result and the parameters."""
    op.derivative(lambda delta, out, x, **params: [chain(delta, slope(x, out, **params))])
