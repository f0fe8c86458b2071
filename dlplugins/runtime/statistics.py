"""Moves the running statistics that a step has observed, in the order that their models were called."""

from collections.abc import Mapping, Sequence

from dlplugins.graph.node import Node
from dlplugins.graph.spec import Value
from dlplugins.ops.modes import Running, moved
from dlplugins.runtime.computation import Computation
from dlplugins.runtime.protocols import Trainable
from dlplugins.runtime.updates import is_within


def in_call_order(computation: Computation) -> list[Running]:
    found = [leaf for leaf in computation.inputs if type(leaf) is Running]
    return sorted(found, key=lambda running: running.birth)


def moving_inputs(
    computation: Computation, trained: Sequence[Trainable], only: object
) -> list[int]:
    """The positions of the statistics that a step would move, in the order that it would."""
    positions = {leaf: at for at, leaf in enumerate(computation.inputs) if type(leaf) is Running}
    return [positions[each] for each in in_call_order(computation) if _moves(each, trained, only)]


def _moves(running: Running, trained: Sequence[Trainable], only: object) -> bool:
    """A statistic moves with its model's weights. If it has none, with the model itself."""
    if running.weights:
        return not set(trained).isdisjoint(running.weights)
    return running.owner is None or (running.owner.trainable and is_within(running.owner, only))


def move(observed: Mapping[Node, Value], trained: Sequence[Trainable], only: object) -> None:
    for node in sorted(observed, key=lambda node: node.operands[1].birth):
        running, momentum = node.operands[1], dict(node.params)["momentum"]
        if type(running) is not Running or not _moves(running, trained, only):
            continue
        if running.owner is None:
            running.source.write(moved(running.source.read(), observed[node], momentum))
        else:
            running.owner.update_statistic(running.name, observed[node], momentum)
