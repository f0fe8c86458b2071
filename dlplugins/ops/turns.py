"""Traces a function as one turn of a loop, with the writes and updates that it makes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from dlplugins.core.errors import DerivativeError, ShapeError
from dlplugins.core.trees import Structure, unflatten_tree
from dlplugins.graph.cell import Cell, within
from dlplugins.graph.differentiation import active_slots
from dlplugins.graph.guards.observing import observe_pure
from dlplugins.graph.guards.packages import is_users
from dlplugins.graph.node import Node, births, is_weight
from dlplugins.graph.op import Values, as_node, input_node
from dlplugins.graph.op_types import promoted
from dlplugins.graph.program import flatten, rebuilt
from dlplugins.graph.spec import INT64, Spec, Value, spec_of
from dlplugins.graph.storage import unpacked
from dlplugins.ops.bodies import (
    Body,
    enclosing_bodies,
    enclosing_steps,
    first_layer,
    placeholder,
    traced_body,
    values_like,
    values_of,
)
from dlplugins.ops.effects import Effects, scope
from dlplugins.ops.elementwise import cast
from dlplugins.ops.shapes import transpose
from dlplugins.ops.writes import common_spec, conformed, write_all

_NOTHING = values_of(None)[1]


def called(
    f: Callable[..., object], construct: str, /, *arguments: object, **keywords: object
) -> object:
    """Calls the user's function for a loop, and refuses what one trace of it would get wrong."""
    call = partial(f, *arguments, **keywords)
    return (
        observe_pure(call, f"The function of a {construct}", [f]).result if is_users(f) else call()
    )


class Turn:
    """`carry, y = f(carry, x)` on placeholders, for an `x` from each of `sequences`.

    `held`, `starts` and `following` have an entry for each carry: the variables that the turn
    updates, the order of its traces, the cells that it writes, and then the user's own.
    """

    def __init__(
        self,
        construct: str,
        f: Callable[[Any, Any], object],
        carry: object = None,
        sequences: Sequence[Value] = (),
        structure: Structure = _NOTHING,
        first_item: int = 0,
    ) -> None:
        self._construct, self._outer, since = construct, scope.get(), next(births)
        starts, self._structure = values_of(carry)
        self._like, self.counter = first_layer([*starts, *sequences]), input_node(Spec((), INT64))
        self.items = [placeholder(Spec(x.shape[1:], x.dtype), self._like) for x in sequences]
        walked = zip([*self.items, self.counter], [*sequences, np.zeros(1, int)], strict=True)
        self._firsts = {item: partial(_item, sequence, first_item) for item, sequence in walked}
        items = unflatten_tree(structure, self.items)
        for sequence in sequences:
            _note_if_weight(sequence)

        def call(held: list[Node]) -> object:
            steps = (*enclosing_steps.get(), self.counter)
            return within(enclosing_steps, steps, f, unflatten_tree(self._structure, held), items)

        self._settle(call, starts)
        if self._outer and self._inner:
            self._carry_effects(self._outer, self._inner, since)
        if self._body.derivatives:
            own = slice(len(self.held) - len(starts), None)
            self._refuse_partial_derivatives(self.held[own], self._given, [*starts, *sequences])

    def _settle(self, call: Callable[[list[Node]], object], starts: list[Value]) -> None:
        """A carry takes the dtype that the turns promote it to, so that `0` can start a float sum.

        Each cell that a turn is found to write is one more carry.
        """
        specs, self._cells = list(map(spec_of, starts)), dict[Cell, Spec]()
        while True:
            held = [placeholder(spec, self._like) for spec in specs]
            begun = {node: partial(as_node, x) for node, x in zip(held, starts, strict=True)}
            self._body = Body(self.counter, None, [], self._firsts | begun)
            self._inner = self._outer and Effects(input_node(self._outer.token.spec), self._outer)
            carried = {cell: input_node(spec) for cell, spec in self._cells.items()}
            pair, writes = traced_body(self._body, self._inner, partial(call, held), carried)
            self._given, y = self._opened(pair)
            settled = list(map(self._carried, specs, map(spec_of, self._given)))
            now = {cell: spec_of(unpacked(cell.read())) for cell in writes}
            written = self._cells | {
                cell: common_spec(cell, self._cells.get(cell) or now[cell], spec_of(x))
                for cell, x in writes.items()
            }
            if settled == specs and written == self._cells:
                break
            specs, self._cells = settled, written
        outputs, self.output_structure = values_of(y)
        self.outputs = [as_node(cast(each, spec_of(each).dtype)) for each in outputs]
        dtypes, cells = [spec.dtype for spec in specs], self._cells.items()
        starts = list(map(cast, starts, dtypes))
        self.first_carry = unflatten_tree(self._structure, starts)
        following = [conformed(writes.get(cell, carried[cell]), spec) for cell, spec in cells]
        self.following = list(map(as_node, [*following, *map(cast, self._given, dtypes)]))
        self.starts = [*(conformed(unpacked(cell.read()), spec) for cell, spec in cells), *starts]
        self.held = [*carried.values(), *held]

    def _opened(self, pair: object) -> tuple[list[Value], object]:
        function = f"The function of a {self._construct}"
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise ShapeError(f"{function} must return a pair: `carry, y`. `y` may be None.")
        if (following := values_like(pair[0], self._structure)) is None:
            raise ShapeError(f"{function} must return a carry of the structure it took.")
        return following, pair[1]

    def _carried(self, before: Spec, after: Spec) -> Spec:
        if before.shape != after.shape:
            raise ShapeError(
                f"A {self._construct}'s carry must keep its shape: {before.shape} became {after.shape}."
            )
        return Spec(before.shape, promoted(before, after))

    def _carry_effects(self, outer: Effects, inner: Effects, since: int) -> None:
        stand_ins = {variable: input_node(variable.spec) for variable in inner.updates}
        following = [*inner.updates.values(), *[inner.token] * inner.fired, *self.following]
        copies = rebuilt(following + self.outputs, stand_ins, since)
        self.following, self.outputs = (
            [copies.get(x, x) for x in xs] for xs in (following, self.outputs)
        )
        self.held[:0] = [*stand_ins.values(), *[inner.start] * inner.fired]
        self.starts[:0] = [*stand_ins, *[outer.token] * inner.fired]

    @property
    def changed(self) -> list[str]:
        """What it writes or updates."""
        variables = self._inner.updates if self._inner else ()
        return [*(cell.label for cell in self._cells), *(each.describe() for each in variables)]

    def last_carry(self, parts: Iterator[Value]) -> Any:
        """Takes the loop's last value for each carry, and gives the user's."""
        if self._outer and self._inner:
            self._outer.absorb(self._inner, parts)
        write_all({cell: next(parts) for cell in self._cells})
        return unflatten_tree(self._structure, parts)

    def _refuse_partial_derivatives(
        self, held: list[Node], following: Values, given: Values
    ) -> None:
        """Within a turn, a carry or an item hides what it was computed from."""
        placeholders = held + self.items
        for roots, targets in self._body.derivatives:
            outside = {target for target in targets if target.birth < self.counter.birth}
            hiding = set(compress(placeholders, _varies(given, outside)))
            while more := set(compress(held, _varies(following, outside | hiding))) - hiding:
                hiding |= more
            if any(_varies(roots, hiding)):
                raise DerivativeError(
                    f"Within a {self._construct}, a derivative cannot follow a carry or an item back to "
                    f"{next(iter(outside)).describe() or 'the layer'} that it was computed from. "
                    f"Differentiate outside the {self._construct}; or, to hold it fixed, write "
                    "`stop_gradient(x)`."
                )
            for enclosing in [each for each in enclosing_bodies.get() if each.side is None]:
                used = compress(given, [any(_varies(roots, {node})) for node in placeholders])
                enclosing.derivatives.append((list(map(as_node, used)), targets))


def _varies(values: Sequence[Value], sources: set[Node]) -> list[bool]:
    """Whether a derivative would pass from each of `values` to any of `sources`."""
    program, nodes, _ = flatten(list(map(as_node, values)))
    active = active_slots(program, {slot for slot, node in enumerate(nodes) if node in sources})
    return [active[slot] for slot in program.outputs]


def _note_if_weight(x: Value) -> None:
    """It may be a stack, which an update that has no loss to look at could not tell otherwise."""
    if isinstance(x, Node) and is_weight(leaf := x.operands[0] if x.op is transpose else x):
        vars(leaf)["_was_mapped"] = True


def _item(sequence: Value, at: int) -> Node:
    return as_node(sequence[at])
