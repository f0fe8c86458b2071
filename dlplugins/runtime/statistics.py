"""Moves the running statistics that a step has observed, in the order that their models were called."""

from collections.abc import Mapping, Sequence
from itertools import chain

from dlplugins.core.trees import flatten_tree
from dlplugins.graph.node import Node
from dlplugins.graph.spec import Value
from dlplugins.ops.modes import Running, moved
from dlplugins.runtime.protocols import Trainable


def moving_inputs(inputs: Sequence[Node], trained: Sequence[Trainable], only: object) -> list[int]:
    """The positions of the statistics that a step would move, in the order that it would."""
    found = [at for at, x in enumerate(inputs) if type(x) is Running and _moves(x, trained, only)]
    return sorted(found, key=lambda at: inputs[at].birth)


def _moves(running: Running, trained: Sequence[Trainable], only: object) -> bool:
    """A statistic moves with its model's weights. If it has none, with the model itself."""
    if running.weights:
        return not set(trained).isdisjoint(running.weights)
    if running.owner is None:
        return True
    given = flatten_tree(only)[0]
    inner = (part for each in given if hasattr(each, "models") for part in each.models().values())
    is_chosen = only is None or any(each is running.owner for each in chain(given, inner))
    return is_chosen and running.owner.trainable


def move(observed: Mapping[Node, Value], trained: Sequence[Trainable], only: object) -> None:
    # A call has one `Running` leaf for each statistic, however many nodes repeat its observation.
    calls = {node.operands[1]: node for node in observed}
    for node in sorted(calls.values(), key=lambda node: node.operands[1].birth):
        running, momentum = node.operands[1], dict(node.params)["momentum"]
        if type(running) is not Running or not _moves(running, trained, only):
            continue
        if running.owner is None:
            running.source.write(moved(running.source.read(), observed[node], momentum))
        else:
            running.owner.update_statistic(running.name, observed[node], momentum)
