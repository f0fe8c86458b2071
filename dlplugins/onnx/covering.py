"""Covers every size of the free axes: with one graph, but for an `If` at some small extents.

Where a guard of that graph fails, either the model fails too, or it is refused. The file checks each
guard again, so at a size that was never searched it stops, and does not give a wrong answer.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dlplugins.graph.node import Node, births
from dlplugins.graph.op import as_node, input_node
from dlplugins.graph.op_types import unbundled
from dlplugins.graph.program import Graph, flatten
from dlplugins.graph.sizes import Size
from dlplugins.graph.spec import Shape
from dlplugins.onnx.axes import FreeAxes, Point, described, distance
from dlplugins.onnx.deciding import first_varying
from dlplugins.onnx.generalising import Generalisation
from dlplugins.onnx.lowering import branch, checked, lowered, lowered_since
from dlplugins.onnx.operators import ExportError, extent_of
from dlplugins.onnx.replaying import MismatchError
from dlplugins.onnx.sampling import CURE, SMALL, Sampler
from dlplugins.onnx.signature import Signature
from dlplugins.onnx.tracing import Trace, array_of, lowered_as_it_is

_PLAIN = (
    "The model's Python decides on, rounds or indexes by a number that changes with a free axis, and "
    "that can no longer be followed: it went through `int`, `float`, `range`, `math` or NumPy. Use "
    "`len(x)`, `x.shape` or `x.size` itself, with Python's operators."
)
# An extent that varies has its axis's name, or is None if it is not that of an axis.
Declared = tuple[int | str | None, ...]


class Exported(NamedTuple):
    graph: Graph
    output_names: list[str]
    output_shapes: Sequence[Declared]


class _Part(NamedTuple):
    """Lowered outputs, for the sizes at which some axes are fixed."""

    roots: list[Node]
    shapes: list[Declared]
    trace: Trace


class _Region:
    def __init__(
        self, sampler: Sampler, signature: Signature, base: Point, free: list[str]
    ) -> None:
        self._sampler, self._signature, self._base = sampler, signature, base
        first = sampler.at(base)
        assert first is not None
        self._first = first
        near = [sampler.neighbours(base, name) for name in free]
        self._axes = [axis for axis, _ in near]
        self._env = FreeAxes(self._axes, base)
        self._traces = [first, *(trace for _, traces in near for trace in traces)]
        self._apart: dict[tuple[str, int], Point] = {}
        """The extents that have graphs of their own, each with a point that has it."""
        self._inputs = [input_node(x.spec_for(self._env.extents)) for x in signature.inputs]
        self._ends = False
        self._require_alike(self._traces)
        longest = [trace for axis in self._axes if (trace := sampler.longest(base, axis))]
        self._ends = bool(longest)
        far = self._require_alike(x for axis in self._axes for x in sampler.far(base, axis))
        moved = {name: traces[at % 2].point[name] for at, ((name, *_), traces) in enumerate(near)}
        self._learn([*longest, *far, *filter(None, [sampler.at(base | moved)])])

    def _require_alike(self, traces: Iterable[Trace]) -> list[Trace]:
        """A first look, which stops a Python loop over rows before it is given very many."""
        alike: list[Trace] = []
        for trace in traces:
            if len(trace.program) != len(self._first.program):
                self._learn([*alike, trace])
            alike.append(trace)
        return alike

    def _generalised(self, traces: list[Trace]) -> Generalisation:
        tapes = list(map(self._sampler.tape, traces))
        return Generalisation(traces, tapes, self._inputs, self._env, self._ends)

    def _learn(self, more: list[Trace]) -> None:
        traces = [*self._traces, *more]
        try:
            self._generic, self._traces = self._generalised(traces), traces
        except MismatchError as error:
            if error.reason:
                raise ExportError(f"{error.reason} {CURE}", error.origin) from None
            raise self._first_misfit(traces, error) from None

    def _first_misfit(self, traces: list[Trace], error: MismatchError) -> ExportError:
        """Where the traces before it have a guard that fails, that names the very size and line."""
        count = len(traces) - 1
        while count > 1:
            try:
                self._generic = self._generalised(traces[:count])
            except MismatchError as earlier:
                count, error = count - 1, earlier
                continue
            self._search(self._generic.replay.origins)
            break
        return self._refusal(traces[count].point, error)

    def _search(self, guards: Iterable[Size]) -> None:
        for room in list(guards):
            while trace := self._counterexample(room):
                if not self._set_apart(trace.point):
                    origin = self._generic.replay.origins.get(room)
                    raise self._refusal(trace.point, MismatchError(None, origin)) from None

    def _refusal(self, point: Point, error: MismatchError) -> ExportError:
        return ExportError(
            f"The model builds one graph for {described(self._base)}, and another for "
            f"{described(point)}, as a Python loop or branch on `len(x)` does. {CURE}",
            error.origin,
        )

    def _is_apart(self, point: Point) -> bool:
        return any(point[name] == extent for name, extent in self._apart)

    def _set_apart(self, point: Point) -> bool:
        """Whether the point has a small extent, which then gets a graph of its own."""
        small = [axis.name for axis in self._axes if point[axis.name] <= SMALL]
        name = min(small, key=point.__getitem__, default=None)
        if name is None or point[name] == self._base[name]:
            return False
        self._apart[name, point[name]] = point
        return True

    def _try_small_sizes(self) -> None:
        lines = (range(axis.near(1), SMALL, axis.step) for axis in self._axes)
        pairs = zip(self._axes, lines, strict=True)
        points = [self._base | {axis.name: n} for axis, line in pairs for n in line]
        points.append(self._base | {axis.name: axis.near(1) for axis in self._axes})
        traces = [x for x in map(self._sampler.at, points) if x and x not in self._traces]
        for group in (traces, *([trace] for trace in traces)):
            group = [x for x in group if x not in self._traces and not self._is_apart(x.point)]
            try:
                if group:
                    self._generic = self._generalised([*self._traces, *group])
                    self._traces += group
            except MismatchError as error:
                if len(group) == 1 and not self._set_apart(group[0].point):
                    raise self._refusal(group[0].point, error) from None

    def _counterexample(self, room: int) -> Trace | None:
        """A trace at which `room` is negative, and that no other graph serves."""
        for name, start, extents in self._env.counterexamples(room):
            # All of the small ones, the next, and the last.
            for extent in sorted({*extents[: SMALL + 1].tolist(), int(extents[-1])}):
                point = start | {name: extent}
                if self._is_apart(point) or not self._sampler.can_afford(self._base, point):
                    continue
                if trace := self._sampler.at(point):
                    return trace
        return None

    def _settle_doubts(self) -> None:
        settled: set[tuple[int, int]] = set()
        while pair := next((x for x in self._generic.known.doubts if x not in settled), None):
            settled.add(pair)
            while (trace := self._counterexample(-distance(*pair))) and self._set_apart(
                trace.point
            ):
                pass
            if trace:
                self._learn([trace])
            else:  # They may yet differ where the search did not reach.
                self._env.require(-distance(*pair))

    def part(self, inputs: list[Node]) -> _Part:
        self._settle_doubts()
        self._try_small_sizes()
        start = next(births)
        graph = flatten(self._generic.roots, self._inputs)
        leaves = graph.inputs[len(inputs) :]
        roots = lowered(graph.program, inputs, leaves, [node.origin for node in graph.nodes])
        self._search(self._env.guards)
        if origin := first_varying([self._sampler.tape(x).decisions for x in self._traces]):
            raise ExportError(f"{_PLAIN} {CURE}", origin)
        extents = {axis.name: self._env.extents[axis.name] for axis in self._axes}
        names = {extent: name for name, extent in extents.items()}
        shapes = [_declared(root.shape, names) for root in roots]
        roots = checked(roots, list(self._env.guards), self._axes)
        for (name, extent), point in self._apart.items():
            others = [other for other in extents if other != name]
            own = _covered(self._sampler, self._signature, inputs, self._start(name, point), others)
            _require_alike_outputs(self._first, own.trace)
            shapes = [_either(*pair, name, extent) for pair in zip(shapes, own.shapes, strict=True)]
            test = lowered_since(next(births), extent_of(name) == extent)
            either = branch(test, own.roots, roots, start)
            roots = list(map(as_node, unbundled(either, len(roots))))
        return _Part(roots, shapes, self._first)

    def _start(self, name: str, point: Point) -> Point:
        """Where the search for an extent's own graph starts."""
        alone = self._base | {name: point[name]}
        return alone if self._sampler.at(alone) else point


def _declared(shape: Shape, names: dict[int, str]) -> Declared:
    return tuple(extent if isinstance(extent, int) else names.get(extent) for extent in shape)


def _either(usual: Declared, own: Declared, name: str, extent: int) -> Declared:
    pairs = zip(usual, own, strict=True)
    return tuple(a if a == b or (a, b) == (name, extent) else None for a, b in pairs)


def _require_alike_outputs(first: Trace, small: Trace) -> None:
    mine, theirs = (each.program.output_specs for each in (first, small))
    kinds = [[(len(spec.shape), spec.dtype) for spec in specs] for specs in (mine, theirs)]
    if kinds[0] != kinds[1] or first.output_names != small.output_names:
        raise ExportError(
            f"The model gives {', '.join(map(str, mine))} for {described(first.point)}, but "
            f"{', '.join(map(str, theirs))} for {described(small.point)}, and an ONNX output has "
            f"one rank and dtype. If it calls `squeeze`, give that an axis. {CURE}"
        )


def _covered(
    sampler: Sampler, signature: Signature, inputs: list[Node], base: Point, free: list[str]
) -> _Part:
    if free:
        return _Region(sampler, signature, base, free).part(inputs)
    trace = sampler.at(base)
    assert trace is not None
    roots = lowered_as_it_is(trace, inputs)
    return _Part(roots, [root.shape for root in roots], trace)


def for_any_size(sampler: Sampler, signature: Signature, example: Trace) -> Exported:
    inputs = [input_node(each.spec) for each in signature.inputs]
    base = sampler.base(example.point)
    roots, shapes, trace = _covered(sampler, signature, inputs, base, list(base))
    return Exported(flatten(roots, inputs), trace.output_names, shapes)


def for_one_size(first: Trace, second: Trace, inputs: list[Node], roots: list[Node]) -> Exported:
    """Two calls must agree, or the file would freeze something that changes."""

    def outline(graph: Graph) -> list[object]:
        arrays = map(array_of, graph.inputs)
        pairs = zip(graph.inputs, arrays, strict=True)
        return [graph.program, *(leaf.source if x is None else x.tobytes() for leaf, x in pairs)]

    graph, again = (flatten(x, inputs) for x in (roots, lowered_as_it_is(second, inputs)))
    if outline(graph) != outline(again) or first.output_names != second.output_names:
        raise ExportError("The model changes from call to call, which an ONNX file cannot.")
    return Exported(graph, first.output_names, [root.shape for root in roots])
