"""A Python function over cells, traced once, and then run as one native call."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, starmap
from typing import Any

import numpy as np

from dlplugins.backends.interface import (
    COMPILING,
    Backend,
    Binding,
    CellUses,
    SizeTable,
    Traced,
)
from dlplugins.compiler.in_place import InPlace, in_place_writes
from dlplugins.compiler.sparsity import sparse_writes
from dlplugins.core.caches import RecentlyUsed
from dlplugins.core.collecting import without_collecting
from dlplugins.core.errors import TracingError
from dlplugins.graph.arrays import Array
from dlplugins.graph.cell import Cell, current, hand_over, uninterrupted, within
from dlplugins.graph.guards.conditions import Guard
from dlplugins.graph.guards.observing import observe_pure
from dlplugins.graph.locking import clock, in_order
from dlplugins.graph.node import Node
from dlplugins.graph.op import as_node, input_node
from dlplugins.graph.program import Graph, as_built, flatten_in_order
from dlplugins.graph.sizes import ShapeEnv, sizes_in
from dlplugins.graph.spec import DType, Shape, Spec, Value, spec_of
from dlplugins.graph.tracing import Tracing
from dlplugins.ops.checks import check
from dlplugins.runtime.steady import SteadyCells

Body = Callable[[Sequence[Value]], Sequence[Value | None]]
"""From arguments to results, in which None may stand for one that does not exist."""

executables: RecentlyUsed[Any] = RecentlyUsed(capacity=128)
"""By program, for every context. Each belongs to the backend that made it."""


_COMMITS, _SPEC = operator.attrgetter("commits"), operator.attrgetter("layout.value")


class NativeCall:
    def __init__(
        self,
        body: Body,
        specs: Sequence[Spec],
        backend: Backend[Any],
        env: ShapeEnv | None = None,
        trains: bool = True,
    ) -> None:
        arguments = [input_node(spec) for spec in specs]

        def trace() -> tuple[Tracing, Sequence[Value | None], object]:
            tracing = Tracing()
            options = within(current, tracing, backend.options)
            return tracing, within(current, tracing, body, arguments), options

        (tracing, results, options), guards, *_ = observe_pure(trace, "A `@fusible` method")
        self.backend, self.assumptions = backend, tracing.assumptions
        self.assumptions.guards.extend(guards)
        outputs = [as_node(result) for result in results if result is not None]
        writes, checked, in_place = self._writes(tracing)
        given, roots = [*arguments, *tracing.reads.values()], [*outputs, *writes.values(), checked]
        graph = flatten_in_order(as_built(roots, given), roots, given)
        _require_closed(graph, len(given), tracing.branches)
        written = {cell: node.spec for cell, node in writes.items()}
        for size in sizes_in(tuple(written.values())):
            size.needs_value()  # A cell has one shape at a time.
        reads, shown = list(tracing.reads), [node.spec for node in outputs]
        inputs = {cell: at for at, cell in enumerate(reads, len(specs))}
        aliases = [
            (at, inputs[x]) for at, x in enumerate(writes, len(outputs)) if x in in_place.writes
        ]
        steady = self._steady = SteadyCells(
            {} if trains or not backend.shares_cells else inputs, writes
        )
        if steady.halved:
            guard = Guard("{0}.are_halved", (steady,), "a weight that bfloat16 held exactly")
            self.assumptions.guards.add(steady, guard)
        cells = CellUses(tuple(aliases), steady.positions, in_place.undoes, steady.halved)
        self.traced = Traced(graph.program, len(specs), reads, shown, written, options, env, cells)
        self.executable: object = None
        self._gaps = [position for position, result in enumerate(results) if result is None]
        self._outputs = [(node.shape, node.dtype) for node in outputs]
        self._read_specs = [node.spec for node in tracing.reads.values()]
        self._cells = frozenset([*reads, *writes])
        self.domains = in_order(cell.domain for cell in self._cells)
        self._changed = in_order(cell.domain for cell in writes)
        self._keeps_layouts = all(cell.layout.value == spec for cell, spec in written.items())
        self._passed, self._clock = backend.passed, clock(self.domains, "commits")
        self._bound_at = -1
        self._bindings: list[Binding | None] = [None, None]
        self._swaps = [cell.buffers.reverse for cell in writes if cell not in in_place.writes]
        self._swaps += [self._bindings.reverse] if self._swaps else []
        self._has_aliases = bool(aliases)

    def _writes(self, tracing: Tracing) -> tuple[dict[Cell, Node], Node, InPlace]:
        """The new value of each cell, the check, and those of the values that are made in place."""
        writes = {cell: as_node(value) for cell, value in tracing.writes.items()}
        if not self.backend.shares_cells:
            return writes, as_node(check(*tracing.conditions)), InPlace({}, False)
        patches, conditions, zeros = sparse_writes(tracing.reads, writes, tracing.conditions)
        for cell in zeros:
            stays = Guard("not {0}[0].item()", (cell.buffers,), "a number that was 0")
            self.assumptions.guards.add(cell, stays)
        checked = as_node(check(*conditions))
        # Within a transaction, a write is held back in any case.
        in_place = in_place_writes(tracing.reads, writes, patches, checked, tracing.parent is None)
        return writes | in_place.writes, checked, in_place

    def compile(self) -> None:
        with COMPILING:
            self.executable = without_collecting(
                partial(self.backend.compile, self.traced, executables.get)
            )

    def size_table(self, values: Sequence[int]) -> SizeTable | None:
        return self.backend.size_table(self.executable, values)

    def __call__(
        self, arguments: Sequence[Value], outputs: Sequence[tuple[Shape, DType]] = ()
    ) -> list[Value] | None:
        """The results; or None, with nothing changed, if the interpreter must take over.

        If sizes vary, their table is the first argument, and `outputs` has the results' shapes.
        """
        results: list[Any] = [*starmap(np.empty, outputs or self._outputs)]
        if not self._run(arguments, results):
            return None
        for position in self._gaps:
            results.insert(position, None)
        return results

    def _run(self, arguments: Sequence[Value], results: list[Array]) -> bool:
        transaction = current.get()
        has_pending = transaction is not None and (
            self._has_aliases or not transaction.spares(self._cells)
        )
        if has_pending or not self._keeps_layouts:
            return self._run_on_copies(arguments, results)
        # The buffers alternate between two arrangements, until someone else commits.
        is_stale = self._bound_at != (commits := self._clock())
        if is_stale or (binding := self._bindings[0]) is None:
            binding = self._bind(is_stale)
            commits = self._bound_at = self._clock()
        run, before, after, spares, can_commit = binding
        if not can_commit:
            return self._run_on_copies(arguments, results)
        arrays = (*self._passed(arguments), *before, *results, *after)
        if self._has_aliases:
            return not run((*arrays, partial(self._commit, spares)))
        if run(arrays):
            return False
        if not self._changed:
            return True
        if commits != self._clock():  # Python, called back, may have swapped buffers.
            self._hand_over([np.array(each) for each in spares])
        elif transaction is not None:
            transaction.absorb({cell: cell.buffers[1] for cell in self.traced.writes})
        else:
            uninterrupted(self._swaps, self._changed)
            self._bound_at += len(self._changed)
        return True

    def _bind(self, is_stale: bool) -> Binding:
        binding = self.backend.bind(self.executable, self.traced)
        if self._steady.positions:
            binding = binding._replace(after=[*binding.after, self._steady.version()])
            binding = binding._replace(can_commit=binding.can_commit and self._steady.are_halved)
        # Another thread may have changed a weight's storage since the assumptions were checked.
        if list(map(_SPEC, self.traced.reads)) != self._read_specs:
            binding = binding._replace(can_commit=False)
        self._bindings[:] = binding, None if is_stale else self._bindings[1]
        return binding

    def _commit(self, written: Sequence[Array], native: Callable[[], int]) -> int:
        """Runs code that changes some cells in place, and swaps the others at the same stroke."""
        counts = list(map(_COMMITS, self.domains))
        was_overtaken = partial(any, map(operator.ne, map(_COMMITS, self.domains), counts))
        ticks = [partial(setattr, each, "commits", each.commits + 1) for each in self._changed]
        following: Iterator[Callable[[], object]] = iter([was_overtaken, *ticks, *self._swaps])
        waiting = operator.length_hint(following)
        if not uninterrupted(chain([native], following), ()):
            self._bound_at += len(self._changed)
        elif operator.length_hint(following) == waiting:
            return 1
        else:
            self._hand_over([np.array(each) for each in written])
        return 0

    def _run_on_copies(self, arguments: Sequence[Value], results: list[Array]) -> bool:
        """For a run over writes that are pending, or one that changes the shape or dtype of a cell."""
        reads = list(map(self.backend.pending, self.traced.reads))
        if list(map(spec_of, reads)) != self._read_specs:
            return False  # A pending write has changed a cell's spec.
        executable, traced = self.executable, self.traced
        if not self._steady.allows([reads[at - traced.arguments] for at in self._steady.halved]):
            return False
        written = self.backend.run_on_copies(executable, traced, arguments, reads, results)
        if written is not None:
            self._hand_over(written)
        return written is not None

    def _hand_over(self, written: Sequence[Value]) -> None:
        pairs = zip(self.traced.writes.items(), map(np.asarray, written), strict=True)
        values = {cell: array.item() if spec.weak else array for (cell, spec), array in pairs}
        hand_over(values, current.get())


def _require_closed(graph: Graph, inputs: int, branches: Sequence[range]) -> None:
    if len(graph.inputs) > inputs:
        raise TracingError(
            "A `@fusible` method used a layer, or a value kept from another trace. "
            "Compute with `weight.data`, `State` and hyperparameters."
        )
    for births in branches:
        if any(node.birth in births for node in graph.nodes if node.operands):
            raise TracingError(
                "A value that was computed in a branch of `cond` or `only_if` is used outside "
                "it, where it might not exist. Return it from `cond`, or keep it in `State`."
            )
