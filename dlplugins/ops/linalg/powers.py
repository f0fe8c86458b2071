"""Powers of a matrix, and its exponential."""

import numpy as np

from dlplugins.core.errors import ShapeError
from dlplugins.graph.dispatch import implements
from dlplugins.graph.op_types import broadcast_shape
from dlplugins.graph.spec import Spec, Value
from dlplugins.ops.linalg import exponential
from dlplugins.ops.linalg.lapack import Lapack, identity_like
from dlplugins.ops.linalg.solves import inverse
from dlplugins.ops.shapes import integers


@implements(np.linalg.matrix_power)
def _matrix_power(a: Value, n: int) -> Value:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"matrix_power needs square matrices, not the shape {a.shape}.")
    (n,) = integers([n], "The exponent of matrix_power")
    if n == 0:
        return identity_like(a)
    power = base = inverse(a) if n < 0 else a
    for bit in f"{abs(n):b}"[1:]:
        power = power @ power
        power = power @ base if bit == "1" else power
    return power


def _blocks(diagonal: Value, corner: Value) -> Value:
    diagonal, corner = np.broadcast_arrays(diagonal, corner)
    rows = [diagonal, corner], [np.zeros_like(corner), diagonal]
    return np.concatenate([np.concatenate(row, -1) for row in rows], -2)


def _expm_change_backward(delta: Value, out: Value, a: Value, step: Value) -> Value:
    side = a.shape[-1]
    doubled = expm_change(_blocks(a.mT, step.mT), _blocks(delta, np.zeros_like(delta)))
    return doubled[..., :side, side:]


def _infer_change(a: Spec, step: Spec) -> Spec:
    return Spec(broadcast_shape("expm", [a.shape, step.shape]), a.dtype)


expm_change: Lapack = Lapack(
    "expm_change",
    exponential.expm_change,
    _infer_change,
    _expm_change_backward,
    lambda delta, out, a, step: expm_change(a.mT, delta),
)
expm = Lapack("expm", exponential.expm, lambda a: a, lambda delta, out, a: expm_change(a.mT, delta))
