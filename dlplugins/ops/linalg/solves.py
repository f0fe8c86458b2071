"""Linear systems.

`lu` has no derivative. What uses its factors takes the matrix too, and gives the delta to that, so
one factorisation serves every solve and all of their derivatives.
"""

from collections.abc import Callable

import numpy as np

from dlplugins.graph.dispatch import implements
from dlplugins.graph.op import Deltas, Flags, Values
from dlplugins.graph.op_types import broadcast_shape, unbundled
from dlplugins.graph.spec import INT64, Bundle, Spec, Value
from dlplugins.ops.linalg import routines
from dlplugins.ops.linalg.lapack import Lapack, squares


def _infer_lu(a: Spec) -> Bundle:
    leading = a.shape[:-2]
    return Bundle((a, Spec((*leading, 1, a.shape[-1]), INT64), Spec(leading, a.dtype)))


def _infer_solution(*specs: Spec, **_: bool) -> Spec:
    leading = broadcast_shape("solve", [each.shape[:-2] for each in specs])
    return Spec(leading + specs[-1].shape[-2:], specs[-1].dtype)


class _Solve(Lapack):
    """The matrix is its first operand, and the right sides are its last. One solve serves both."""

    def __init__(self, name: str, routine: Callable[..., Value]) -> None:
        super().__init__(name, routine, _infer_solution)
        self.differentiable = True

    def backward(
        self, delta: Value, out: Value, operands: Values, wanted: Flags, **params: object
    ) -> Deltas:
        transposed = bool(params["transposed"])
        of_sides = self(*operands[:-1], delta, **params | {"transposed": not transposed})
        of_matrix = None
        if wanted[0]:
            of_matrix = out @ -of_sides.mT if transposed else -of_sides @ out.mT
        return [of_matrix, *[None] * (len(operands) - 2), of_sides if wanted[-1] else None]


# Both triangles in one matrix, transposed; the order of the rows; and the sign of that order.
lu = Lapack("lu", routines.lu, _infer_lu)
solve = _Solve("solve", routines.solve)
# The other half of the matrix must be zero. It gets a delta too, as it would from `solve`.
solve_triangular = _Solve("solve_triangular", routines.solve_triangular)
inv = Lapack(
    "inv",
    routines.inv,
    lambda a, factors, order: _infer_solution(order, factors, a),
    lambda delta, out, *_: -out.mT @ delta @ out.mT,
)


def factorised(a: Value) -> list[Value]:
    """The matrix, its factors and their order: the first operands of all that uses `lu`."""
    return [a, *unbundled(lu(a), 2)]


@implements(np.linalg.inv)
def inverse(a: object) -> Value:
    return inv(*factorised(squares("inv", a)))
