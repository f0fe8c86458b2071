"""Keeps a step from leaving NaN or infinity in a weight or in `State`."""

from collections.abc import Iterable

import numpy as np

from dlplugins.core.errors import NonFiniteError
from dlplugins.graph.arrays import on_host
from dlplugins.graph.cell import Cell, current
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_node
from dlplugins.graph.spec import Value, spec_of
from dlplugins.graph.tracing import Tracing
from dlplugins.ops.assignment import rows_set
from dlplugins.ops.checks import is_plainly_finite
from dlplugins.ops.complex_parts import real_view
from dlplugins.runtime.diagnosis import UNCHANGED, kind_of_fault


def require_finite_writes(
    cells: Iterable[Cell] | None = None, owner: str = "", in_step: bool = True
) -> None:
    """Checks what the step has written so far. An entry that was not finite may stay so."""
    transaction = current.get()
    assert transaction is not None
    for cell in list(transaction.writes) if cells is None else cells:
        value = transaction.writes.get(cell)
        # Native code has checked what it wrote in place.
        if value is None or value is cell.buffers[1] or transaction.checked.get(cell) is value:
            continue
        transaction.checked[cell] = value
        if spec_of(value).dtype.kind not in "fc":
            continue
        if isinstance(transaction, Tracing) and isinstance(value, Node):
            # Where this fails wrongly the interpreter takes over, and decides.
            is_strict = value.shape != cell.layout.value.shape or is_plainly_finite(cell.stored())
            before = None if is_strict else real_view(transaction.before(cell))
            checked = rows_set(value, transaction.reads.get(cell)) if is_strict else None
            for each in checked or [value]:
                transaction.conditions.append(as_node(_is_acceptable(real_view(each), before)))
        elif not is_plainly_finite(value := on_host(value)):
            old = cell.stored() if np.shape(value) == cell.layout.value.shape else None
            if not np.all(_is_acceptable(value, old)):
                weight = cell.owner and cell.owner()
                subject = weight.describe() if isinstance(weight, Node) else cell.label + owner
                ending = f", though the loss and its deltas were finite. {UNCHANGED}"
                raise NonFiniteError(
                    f"The update would put {kind_of_fault(value)} in {subject}, which is "
                    f"{spec_of(value).dtype}{ending if in_step else '. No `add_update` took effect.'}"
                )


def _is_acceptable(new: Value, old: Value | None) -> Value:
    return np.isfinite(new) if old is None else np.isfinite(new) | (new == old) | (old != old)
