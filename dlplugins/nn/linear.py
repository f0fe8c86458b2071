"""The affine map of a dense layer."""

from dlplugins.graph.kinds import Composite
from dlplugins.graph.spec import Value
from dlplugins.ops.elementwise import cast
from dlplugins.ops.products import matmul


@Composite
def dense(x: Value, weight: Value, *bias: Value) -> Value:
    """One node, since a plain training loop pays for each node at every step."""
    out = matmul(cast(x, weight.dtype), weight)
    return out + bias[0] if bias else out
