"""Calls a model or a loss for the trainer's own purposes, and leaves no trace of it."""

import random
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from dlplugins.graph.arrays import Array
from dlplugins.graph.cell import Transaction, current, within
from dlplugins.graph.node import Node
from dlplugins.graph.op import INPUT
from dlplugins.graph.program import execute
from dlplugins.runtime.computation import Computation

if TYPE_CHECKING:
    from dlplugins.training.trainer import Trainers

T = TypeVar("T")


def rehearsed(trainer: "Trainers.Trainer", action: Callable[[], T]) -> T:
    """What `action` gives, with the global generators seeded.

    Cells, generators, and the attributes of models, the loss and the metrics are then as before.
    """
    model = trainer.model
    metrics = (getattr(metric, "function", metric) for metric in trainer.metrics.values())
    owners = [model, *model.models().values(), trainer.loss, *metrics]
    held = [x for each in filter(_has_own_attributes, owners) for x in vars(each).values()]
    generators = [x for x in (trainer.hp.rng, *held) if isinstance(x, np.random.Generator)]
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), ExitStack() as undo:
        undo.callback(attributes_kept(owners))
        for each in generators:
            undo.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(random.setstate, random.getstate())
        np.random.seed(0)
        random.seed(0)
        return within(current, Transaction(), action)


def attributes_kept(owners: Iterable[object]) -> Callable[[], None]:
    """Gives what puts their attributes back as they are now."""
    kept = [(vars(each), dict(vars(each))) for each in owners if _has_own_attributes(each)]

    def undo() -> None:
        for attributes, before in kept:
            for name in attributes.keys() - before.keys():
                del attributes[name]
            attributes.update(before)

    return undo


def _has_own_attributes(owner: object) -> bool:
    return isinstance(getattr(owner, "__dict__", None), dict)


def interpreted(layers: Sequence[Node], training: bool) -> list[Array]:
    """Their values, alike on every machine, and with no say in what is compiled."""
    return list(map(np.array, streamed(layers, training)))


def streamed(layers: Sequence[Node], training: bool) -> Iterator[Array]:
    """As `interpreted`, but it copies nothing, and lets go of each value after its last use."""
    computation = Computation(layers)
    inputs = computation.input_values(computation.argument_values({}), training, stepping=True)
    program, given = computation.quiet_program(), iter(inputs)
    waiting = deque(program.outputs)
    uses = Counter([*waiting, *(slot for each in program.instructions for slot in each[1])])
    values: dict[int, Any] = {}

    def take(slot: int) -> Any:
        uses[slot] -= 1
        return values[slot] if uses[slot] else values.pop(slot)

    for slot, (op, slots, params, spec) in enumerate(program.instructions):
        values[slot] = (
            next(given) if op is INPUT else execute(op, [*map(take, slots)], params, spec)
        )
        while waiting and waiting[0] <= slot:
            yield np.asarray(take(waiting.popleft()))
