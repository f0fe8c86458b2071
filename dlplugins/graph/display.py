"""How weights and layers show in a notebook. Showing one computes nothing."""

from typing import Any

import numpy as np

from dlplugins.core.markup import card, preformatted, table
from dlplugins.graph.node import Node, is_weight
from dlplugins.graph.op import CONSTANT, INPUT, written_number
from dlplugins.graph.program import flatten
from dlplugins.graph.spec import Spec
from dlplugins.graph.state import declared_states


def weight_html(weight: Any) -> str:
    """Its values, and a line of statistics for them and for each `State` that is in use."""
    used = [state.name for state in declared_states(type(weight)) if state.name in vars(weight)]
    rows = [(name, *_statistics(getattr(weight, name))) for name in ("data", *used)]
    text = np.array2string(np.asarray(weight.data), precision=4, threshold=100, max_line_width=100)
    summary = f"{type(weight).__name__} {weight.spec}{'' if weight.trainable else ', frozen'}"
    statistics = table(("", "least", "mean", "greatest", "deviation"), rows)
    return card(weight.name, summary, statistics, preformatted(text))


def _statistics(value: object) -> list[str]:
    array = np.asarray(value)
    array = np.asarray(np.abs(array) if array.dtype.kind == "c" else array, float)
    if array.size < 2:
        return ["", *(f"{each:.4g}" for each in array.flat)]
    with np.errstate(all="ignore"):
        return [f"{measure(array):.4g}" for measure in (np.min, np.mean, np.max, np.std)]


def number_in(node: Node) -> str | None:
    """The number that a leaf was written as, if it was."""
    if (value := written_number(node)) is None:
        return None
    return f"{value:.6g}" if node.dtype.kind == "f" else str(value)


def layer_html(layer: Node) -> str:
    """Its formula, a line for each operation."""
    program, nodes, inputs = flatten([layer])
    labels: list[str] = []
    rows: list[tuple[str, str, str]] = []
    for node, (op, operands, _, spec) in zip(nodes, program.instructions, strict=True):
        own = node.name if node.describe() else None  # type: ignore[attr-defined]
        if op is INPUT or op is CONSTANT:
            labels.append(own or number_in(node) or str(spec))
        else:
            labels.append(own or f"%{len(rows) + 1}")
            call = f"{op.name}({', '.join(labels[slot] for slot in operands)})"
            rows.append((labels[-1], call, str(spec) if isinstance(spec, Spec) else ""))
    count = sum(map(is_weight, inputs))
    note = f"{layer.spec}, from {count} weight{'s' * (count != 1)}. For its value, call predict()."
    return card(type(layer).__name__, note, table(("", "operation", "result"), rows))
