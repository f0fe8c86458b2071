"""A Python function over cells, traced once, and then run as one native call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, starmap
from typing import Any, NamedTuple

import numpy as np

from dlplugins.compiler.sparsity import sparse_writes
from dlplugins.core.caches import RecentlyUsed
from dlplugins.core.errors import TracingError
from dlplugins.graph.arrays import Array
from dlplugins.graph.cell import Cell, clock, current, hand_over, uninterrupted, within
from dlplugins.graph.guards.conditions import Guard
from dlplugins.graph.guards.observing import observe_pure
from dlplugins.graph.op import as_node, input_node
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import Spec, Value, spec_of
from dlplugins.graph.tracing import Tracing
from dlplugins.ops.checks import check

# Takes values and returns a list of them, in which None may stand for one that does not exist.
Body = Callable[..., Sequence[Value]]
_NOTHING = np.empty(0, bool)


class Turn(NamedTuple):
    """What runs on the cells as they lie now. It takes arguments, `before`, results and `after`."""

    run: Callable[[tuple[Value, ...]], int]
    before: Sequence[Array]
    after: Sequence[Array]
    spares: Sequence[Any]
    """The buffers that it writes."""


class NativeCall:
    """Its program takes the arguments and then the cells read. It gives the results, then the
    indices and rows of each cell that is patched, then the cells written whole, then the check.

    It runs on the CPU. Another machine overrides how it is compiled, and where its cells lie.
    """

    takes_gpu_arrays = False
    _patches_rows = True
    _executables: RecentlyUsed[Any] = RecentlyUsed(capacity=128)

    def __init__(self, body: Body, specs: Sequence[Spec]) -> None:
        arguments = [input_node(spec) for spec in specs]

        def trace() -> tuple[Tracing, Sequence[Value]]:
            tracing = Tracing()
            return tracing, within(current, tracing, body, *arguments)

        (tracing, results), guards, *_ = observe_pure(trace, "A `@fusible` method")
        self.assumptions = tracing.assumptions
        self.assumptions.guards.extend(guards)
        self._gaps = [position for position, result in enumerate(results) if result is None]
        outputs = [as_node(result) for result in results if result is not None]
        patches, conditions, zeros = sparse_writes(
            tracing.reads, tracing.writes if self._patches_rows else {}, tracing.conditions
        )
        for cell in zeros:
            stays = Guard("not {0}[0].item()", (cell.buffers,), "a number that was 0")
            self.assumptions.guards.add(cell, stays)
        self._patched = list(patches)
        writes = {cell: node for cell, node in tracing.writes.items() if cell not in patches}
        outputs += chain.from_iterable(patches.values())
        self._outputs = [(node.shape, node.dtype) for node in outputs]
        self._reads = list(tracing.reads)
        self._read_specs = [node.spec for node in tracing.reads.values()]
        self._writes = {cell: node.spec for cell, node in writes.items()}
        self._cells = frozenset([*self._reads, *self._writes])
        given = [*arguments, *tracing.reads.values()]
        checked = as_node(check(*conditions))
        graph = flatten([*outputs, *writes.values(), checked], given)
        if len(graph.inputs) > len(given):
            raise TracingError(
                "A `@fusible` method used a layer, or a value kept from another trace. "
                "Compute with `weight.data`, `State` and hyperparameters."
            )
        for births in tracing.branches:
            if any(node.birth in births for node in graph.nodes if node.operands):
                raise TracingError(
                    "A value that was computed in a branch of `cond` or `only_if` is used outside "
                    "it, where it might not exist. Return it from `cond`, or keep it in `State`."
                )
        self.program: Program = graph.program
        self.executable: Any = None
        self._passed: Callable[[Sequence[Value]], Iterable[Value]] = partial(
            map, np.ascontiguousarray
        )
        self._keeps_layouts = all(cell.layout.value == spec for cell, spec in self._writes.items())
        self._commits = -1
        self._turns: list[Turn | None] = [None, None]
        self._swaps = [cell.buffers.reverse for cell in self._writes]
        self._swaps += [self._turns.reverse] if self._swaps else []

    def compile(self) -> None:
        from dlplugins.backends.cpu.executable import prepare  # LLVM is slow to import.

        self.executable = self._executables.get(self.program, lambda: prepare(self.program))

    def __call__(self, arguments: Sequence[Value]) -> list[Value] | None:
        """The results; or None, with nothing changed, if the interpreter must take over."""
        results: list[Value] = [*starmap(np.empty, self._outputs)]
        transaction = current.get()
        if self._keeps_layouts and (transaction is None or transaction.spares(self._cells)):
            # The buffers alternate between two arrangements, until someone else commits.
            if self._commits != clock.commits:
                self._turns[:] = None, None
            if (turn := self._turns[0]) is None:
                turn = self._turns[0] = self._arranged()
            run, before, after, spares = turn
            commits = clock.commits
            if run((*self._passed(arguments), *before, *results, *after)):
                return None
            if commits != clock.commits:  # Python, called back, may have moved or swapped buffers.
                self._hand_over([np.array(each) for each in spares], results)
                self._turns[:] = None, None
            elif transaction is not None:
                in_place = {cell: cell.buffers[1] for cell in self._writes}
                transaction.absorb(in_place | self._patched_values(results))
            elif self._patched:
                patches = self._take_patches(results)
                writes = [partial(cell.buffers[0].__setitem__, *patch) for cell, patch in patches]
                uninterrupted(writes + self._swaps)
            elif self._swaps:
                uninterrupted(self._swaps)
            self._commits = clock.commits
        elif not self._run_with_copies(arguments, results):
            return None
        for position in self._gaps:
            results.insert(position, None)
        return results

    def _arranged(self) -> Turn:
        for cell in self._cells:
            cell.move_to_host()
        reads, spares = [c.buffers[0] for c in self._reads], [c.buffers[1] for c in self._writes]
        return Turn(self.executable.run, reads, [*spares, _NOTHING], spares)

    def _take_patches(self, results: list[Value]) -> list[tuple[Cell, tuple[Array, Array]]]:
        """Removes each patch's indices and rows from the end of `results`."""
        return [(cell, (results.pop(-2), results.pop())) for cell in reversed(self._patched)]

    def _patched_values(self, results: list[Value]) -> dict[Cell, Value]:
        values = {}
        for cell, (indices, rows) in self._take_patches(results):
            values[cell] = np.array(cell.read())
            values[cell][indices] = rows
        return values

    def describe(self, arguments: Sequence[Value] | None) -> tuple[str, Iterator[str]]:
        """Its machine, and lines on its kernels. Given arguments it times them, to no other effect."""
        from dlplugins.backends.cpu.executable import Plan, describe

        plan = Plan(self.program)
        lines = describe(plan, None if arguments is None else self._rehearsal(arguments))
        return f"native ({plan.target.cpu}, {plan.target.threads} threads)", lines

    def _rehearsal(self, arguments: Sequence[Value]) -> list[tuple[Value, ...]]:
        """Arrays to run the program on for no effect: copies of the cells, each way round."""
        copies = {cell: Cell(cell.read()).buffers for cell in (*self._reads, *self._writes)}
        for front, spare in copies.values():
            spare[...] = front
        turns = []
        for turn in (0, 1):
            reads = [copies[cell][turn * (cell in self._writes)] for cell in self._reads]
            writes = [
                copies[cell][1 - turn]
                if spec == cell.layout.value
                else np.empty(spec.shape, spec.dtype)
                for cell, spec in self._writes.items()
            ]
            results = [np.empty(*output) for output in self._outputs]
            turns.append(
                (*map(np.ascontiguousarray, arguments), *reads, *results, *writes, _NOTHING)
            )
        return turns

    def _run_with_copies(self, arguments: Sequence[Value], results: list[Value]) -> bool:
        """For a run over writes that are pending, or one that changes the shape or dtype of a cell."""
        reads = list(map(self._pending, self._reads))
        if list(map(spec_of, reads)) != self._read_specs:
            return False  # A pending write has changed a cell's spec.
        written = self._run_on(arguments, reads, results)
        if written is not None:
            self._hand_over(written, results)
        return written is not None

    def _pending(self, cell: Cell) -> Value:
        return cell.read()

    def _hand_over(self, written: Sequence[Any], results: list[Value]) -> None:
        pairs = zip(self._writes.items(), map(np.asarray, written), strict=True)
        values = {cell: array.item() if spec.weak else array for (cell, spec), array in pairs}
        hand_over(values | self._patched_values(results), current.get())

    def _run_on(
        self, arguments: Sequence[Value], reads: list[Value], results: list[Value]
    ) -> list[Any] | None:
        """New arrays for the cells that it writes, unless a check failed."""
        written = [np.empty(spec.shape, spec.dtype) for spec in self._writes.values()]
        inputs = self._passed([*arguments, *reads])
        return None if self.executable.run((*inputs, *results, *written, _NOTHING)) else written
