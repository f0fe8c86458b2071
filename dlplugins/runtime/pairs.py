"""Shows plugins a complex weight as pairs of reals, so that no optimizer need know of complex ones.

Throughout a step its data and its deltas have a last axis for the two parts. Once the update has
begun, when nothing more is built on the weight, so do its `shape` and `dtype`.
"""

from contextvars import ContextVar

import numpy as np

from dlplugins.graph.spec import Spec, Value, paired, spec_of
from dlplugins.ops.complex_parts import from_pairs
from dlplugins.ops.elementwise import cast
from dlplugins.runtime.computation import active

# True within an update, and where a plugin starts its `State`, which may be outside any step.
updating: ContextVar[bool] = ContextVar("updating", default=False)


def is_data_paired() -> bool:
    return updating.get() or ((run := active.get()) is not None and run.step is not None)


def shown_spec(spec: Spec) -> Spec:
    return paired(spec) if updating.get() else spec


def unpaired(value: Value, spec: Spec) -> Value:
    """Joins real pairs that stand for a complex value of that spec."""
    pairs = paired(spec)
    if np.shape(value) != pairs.shape or spec_of(value).dtype.kind == "c":
        return value
    return from_pairs(cast(value, pairs.dtype))
