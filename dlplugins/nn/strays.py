"""Notices what a model's `forward` uses and no search finds.

Walking the graph of every call would slow the plain loop. So a call is walked at once if it builds
a new number of nodes, and otherwise only when it is run with cells that are new together.
"""

import operator
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from dlplugins.core.trees import children
from dlplugins.graph.cell import Cell
from dlplugins.graph.node import Node
from dlplugins.graph.program import flatten
from dlplugins.nn.members import is_changing
from dlplugins.nn.ownership import Search
from dlplugins.runtime.step import Step

_MOST_RUNS = 256


class Seen(dict[int, "weakref.ref[Any]"]):
    """A weak set, with no callbacks, in which Python would drop a Ctrl-C. A copy starts empty."""

    def has(self, thing: object) -> bool:
        return (reference := self.get(id(thing))) is not None and reference() is thing

    def add(self, things: Iterable[object]) -> None:
        self.update((id(thing), weakref.ref(thing)) for thing in things)

    def alive(self) -> list[Any]:
        return [thing for reference in list(self.values()) if (thing := reference()) is not None]

    def __reduce__(self) -> tuple[object, ...]:
        return Seen, ()


class Call(tuple[Any, ...]):
    """On a node: the model that returned it, its arguments, and any inner call that returned it."""

    __slots__ = ()

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()


def nodes_in(tree: object) -> Iterator[Node]:
    if isinstance(tree, Node):
        yield tree
    for part in (children(tree) or {}).values():
        yield from nodes_in(part)


def note_strays(model: Any, given: object, returned: object) -> None:
    """Lists what changes, and went into a result, but is neither the model's nor an argument's."""
    notes, passed = model.model_notes, list(nodes_in(given))
    leaves = flatten(list(nodes_in(returned)), passed).inputs[len(passed) :]
    new = (leaf for leaf in leaves if is_changing(leaf) and not notes.cells.has(leaf.source))
    if used := {leaf.source: getattr(leaf, "owner", None) or leaf for leaf in new}:
        parts = dict(Search(model).everything(model.path_members() | {"": given})).values()
        known = {id(x) for part in (model, *parts) for x in (part, getattr(part, "source", None))}
        notes.strays += [x for cell, x in used.items() if known.isdisjoint([id(cell), id(x)])]
        notes.cells.add(used)


_jobs = Seen()
_runs: dict[int, list["weakref.ref[Cell]"]] = {}
"""The cells of each recent run, by a hash of them all."""


def audit_step(step: Step) -> None:
    """The steps of one job have the same cells, so only the first costs anything."""
    job = step.job
    if job is None or (known := _jobs.get(id(job))) is None or known() is not job:
        _audit(step.computation.nodes, step.computation.inputs)
        if len(_jobs) > _MOST_RUNS:
            _jobs.clear()
        _jobs.add([job] if job else [])


def audit_prediction(layers: object) -> None:
    """It needs no order, and so is several times quicker than `flatten`."""
    nodes = [layers] if isinstance(layers, Node) else list(nodes_in(layers))
    seen = set(nodes)
    for node in nodes:
        for operand in node.operands:
            if operand not in seen:
                seen.add(operand)
                nodes.append(operand)
    _audit(nodes, nodes)


def _audit(nodes: Iterable[Node], leaves: Iterable[Node]) -> None:
    cells = frozenset([leaf.source for leaf in leaves if type(leaf.source) is Cell])
    # A cell that has gone may have left its address, and so its hash, to another.
    if (known := _runs.get(hash(cells))) is not None and all(map(operator.call, known)):
        return
    for node in nodes:
        call = getattr(node, "returned_by", None)
        while call:
            model, given, call = call
            note_strays(model, given, node)
    if len(_runs) > _MOST_RUNS:
        _runs.clear()
    _runs[hash(cells)] = list(map(weakref.ref, cells))
