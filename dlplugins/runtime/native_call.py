"""A Python function over cells, traced once, and then run as one native call."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, starmap
from typing import Any

import numpy as np

from dlplugins.backends.interface import COMPILING, Backend, Binding, SizeTable, Traced
from dlplugins.compiler.sparsity import sparse_writes
from dlplugins.core.caches import RecentlyUsed
from dlplugins.core.collecting import without_collecting
from dlplugins.core.errors import TracingError
from dlplugins.graph.arrays import Array
from dlplugins.graph.cell import Cell, current, hand_over, uninterrupted, within
from dlplugins.graph.guards.conditions import Guard
from dlplugins.graph.guards.observing import observe_pure
from dlplugins.graph.locking import clock, in_order
from dlplugins.graph.op import as_node, input_node
from dlplugins.graph.program import Graph, as_built, flatten_in_order
from dlplugins.graph.sizes import ShapeEnv, sizes_in
from dlplugins.graph.spec import DType, Shape, Spec, Value, spec_of
from dlplugins.graph.tracing import Tracing
from dlplugins.ops.checks import check

Body = Callable[[Sequence[Value]], Sequence[Value | None]]
"""From arguments to results, in which None may stand for one that does not exist."""

executables: RecentlyUsed[Any] = RecentlyUsed(capacity=128)
"""By program, for every context. Each belongs to the backend that made it."""


class NativeCall:
    """Its results are the body's, and then the indices and rows of each cell that is patched."""

    def __init__(
        self, body: Body, specs: Sequence[Spec], backend: Backend[Any], env: ShapeEnv | None = None
    ) -> None:
        arguments = [input_node(spec) for spec in specs]

        def trace() -> tuple[Tracing, Sequence[Value | None], object]:
            tracing = Tracing()
            options = within(current, tracing, backend.options)
            return tracing, within(current, tracing, body, arguments), options

        (tracing, results, options), guards, *_ = observe_pure(trace, "A `@fusible` method")
        self.backend, self.assumptions = backend, tracing.assumptions
        self.assumptions.guards.extend(guards)
        writes = {cell: as_node(value) for cell, value in tracing.writes.items()}
        patchable = writes if backend.patches_rows else {}
        patches, conditions, zeros = sparse_writes(tracing.reads, patchable, tracing.conditions)
        for cell in zeros:
            stays = Guard("not {0}[0].item()", (cell.buffers,), "a number that was 0")
            self.assumptions.guards.add(cell, stays)
        self.patched = list(patches)
        writes = {cell: node for cell, node in writes.items() if cell not in patches}
        outputs = [as_node(result) for result in results if result is not None]
        outputs += chain.from_iterable(patches.values())
        given = [*arguments, *tracing.reads.values()]
        roots = [*outputs, *writes.values(), as_node(check(*conditions))]
        graph = flatten_in_order(as_built(roots, given), roots, given)
        _require_closed(graph, len(given), tracing.branches)
        written = {cell: node.spec for cell, node in writes.items()}
        for size in sizes_in(tuple(written.values())):
            size.needs_value()  # A cell has one shape at a time.
        reads, shown = list(tracing.reads), [node.spec for node in outputs]
        self.traced = Traced(graph.program, len(specs), reads, shown, written, options, env)
        self.executable: object = None
        self._gaps = [position for position, result in enumerate(results) if result is None]
        self._outputs = [(node.shape, node.dtype) for node in outputs]
        self._read_specs = [node.spec for node in tracing.reads.values()]
        self._cells = frozenset([*reads, *writes])
        self.domains = in_order(cell.domain for cell in self._cells)
        self._changed = in_order(cell.domain for cell in (*writes, *patches))
        self._keeps_layouts = all(cell.layout.value == spec for cell, spec in written.items())
        self._passed, self._clock = backend.passed, clock(self.domains, "commits")
        self._bound_at = -1
        self._bindings: list[Binding | None] = [None, None]
        self._swaps = [cell.buffers.reverse for cell in writes]
        self._swaps += [self._bindings.reverse] if self._swaps else []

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
        transaction = current.get()
        if self._keeps_layouts and (transaction is None or transaction.spares(self._cells)):
            # The buffers alternate between two arrangements, until someone else commits.
            binding, commits = self._bindings[0], self._clock()
            if binding is None or self._bound_at != commits:
                binding = self._bind(is_stale=self._bound_at != commits)
                commits = self._bound_at = self._clock()
            run, before, after, spares = binding
            if run((*self._passed(arguments), *before, *results, *after)):
                return None
            if self._changed:
                # Python, called back, may have moved or swapped buffers.
                if commits != self._clock():
                    self._hand_over([np.array(each) for each in spares], results)
                elif transaction is not None:
                    in_place = {cell: cell.buffers[1] for cell in self.traced.writes}
                    transaction.absorb(in_place | self._patched_values(results))
                else:
                    patches = self._patches(results) if self.patched else None
                    uninterrupted(patches + self._swaps if patches else self._swaps, self._changed)
                    self._bound_at += len(self._changed)
        elif not self._run_on_copies(arguments, results):
            return None
        for position in self._gaps:
            results.insert(position, None)
        return results

    def _bind(self, is_stale: bool) -> Binding:
        binding = self.backend.bind(self.executable, self.traced)
        self._bindings[:] = binding, None if is_stale else self._bindings[1]
        return binding

    def _patches(self, results: list[Array]) -> list[Callable[[], None]]:
        return [partial(c.buffers[0].__setitem__, *rows) for c, rows in self._take_patches(results)]

    def _take_patches(self, results: list[Array]) -> list[tuple[Cell, tuple[Array, Array]]]:
        """Removes each patch's indices and rows from the end of `results`."""
        return [(cell, (results.pop(-2), results.pop())) for cell in reversed(self.patched)]

    def _patched_values(self, results: list[Array]) -> dict[Cell, Value]:
        values: dict[Cell, Value] = {}
        for cell, (indices, rows) in self._take_patches(results):
            values[cell] = patched = np.array(cell.read())
            patched[indices] = rows
        return values

    def _run_on_copies(self, arguments: Sequence[Value], results: list[Array]) -> bool:
        """For a run over writes that are pending, or one that changes the shape or dtype of a cell."""
        reads = list(map(self.backend.pending, self.traced.reads))
        if list(map(spec_of, reads)) != self._read_specs:
            return False  # A pending write has changed a cell's spec.
        executable, traced = self.executable, self.traced
        written = self.backend.run_on_copies(executable, traced, arguments, reads, results)
        if written is not None:
            self._hand_over(written, results)
        return written is not None

    def _hand_over(self, written: Sequence[Value], results: list[Array]) -> None:
        pairs = zip(self.traced.writes.items(), map(np.asarray, written), strict=True)
        values = {cell: array.item() if spec.weak else array for (cell, spec), array in pairs}
        hand_over(values | self._patched_values(results), current.get())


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
