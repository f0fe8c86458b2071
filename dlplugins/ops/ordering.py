"""Operations that change no value, and only tell the compiler when or where to compute one."""

from collections.abc import Sequence

import numpy as np

from dlplugins.graph.node import Node
from dlplugins.graph.op_types import Bundler, Primitive, passing, unbundled
from dlplugins.graph.spec import BOOL, Spec, Value

# Gives its operands back. What is computed from its results is computed after it, and is never
# taken for the same work on its operands.
barrier = Bundler("barrier")

# Gives its first operand, once the others have been computed.
after = passing("after", lambda x, *_: x)

# Its operand in C order, by a copy that fuses with nothing, and so can transpose in registers.
contiguous = passing("contiguous", np.asarray)

# Its operand, computed here, and not later with whatever uses it.
stored = passing("stored", lambda x: x)

# Whether every check before the barrier that gave its operand has passed. The interpreter would
# have raised.
checks_passed = Primitive("checks_passed", lambda _: np.array(True), lambda _: Spec((), BOOL))


def behind_barrier(values: Sequence[Value]) -> list[Value]:
    """Plain data stays as it is."""
    nodes = [each for each in values if isinstance(each, Node)]
    held = iter(unbundled(barrier(*nodes), len(nodes)) if nodes else ())
    return [next(held) if isinstance(each, Node) else each for each in values]
