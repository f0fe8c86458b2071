"""Runs a graph whose structure never repeats, from operations that do.

Each distinct operation is compiled alone, forward and backward. A run is then a list of those
pieces and of their buffers, which one native call walks.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from dlplugins.graph.arrays import CACHE_LINE, Array
from dlplugins.graph.differentiation import carries_delta, conform
from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import CONSTANT, INPUT, Op, as_node, input_node
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import Spec, Value

if TYPE_CHECKING:
    from dlplugins.backends.cpu.op_sequence import Stitch

FEWEST_OPERATIONS = 24
_RUNS_BEFORE_COMPILING = 8
_MOST_PIECES = 512
# For each new piece, this many operations are interpreted first.
_PIECE_COST = 500


class _Piece:
    """One operation on given specs. `kinds` has, for each operand, its spec and whether it varies;
    `pattern` says which operands are the same value.
    """

    def __init__(
        self, op: Op, params: Params, kinds: tuple[Any, ...], spec: Spec, pattern: Any
    ) -> None:
        self._signature = op, params, kinds, spec, pattern
        self.varies = (
            op.differentiable and carries_delta(spec) and any(varies for _, varies in kinds)
        )
        self.kind = spec, self.varies
        self.nbytes = _room(spec)
        self.runs = 0
        self.forward: Stitch | None = None
        self.backward: Stitch | None = None
        self.is_ready = self.is_refused = False
        self.reached: list[int] = []
        """The distinct operands that its backward pass adds a delta to."""

    def programs(self) -> tuple[Program, Program | None]:
        """Forward takes the distinct operands. Backward takes those, the result and its delta, and
        the deltas so far, and gives the deltas after.
        """
        op, params, kinds, spec, pattern = self._signature
        inputs = [input_node(own) for own, _ in kinds]
        pattern = range(len(kinds)) if pattern is None else pattern
        operands = [inputs[at] for at in pattern]
        forward = flatten([Node(op, tuple(operands), params, spec)], inputs).program
        if not self.varies:
            return forward, None
        out, seed = input_node(spec), input_node(spec)
        _, pull = op.linearize(operands, [kinds[at][1] for at in pattern], dict(params), out)
        so_far: dict[int, Node] = {}
        after: dict[int, Value] = {}
        for at, delta in zip(pattern, pull(seed), strict=True):
            if delta is not None and kinds[at][1]:
                start = so_far.setdefault(at, input_node(kinds[at][0]))
                after[at] = after.get(at, start) + conform(delta, kinds[at][0])
        self.reached = list(after)
        given = [*inputs, out, seed, *so_far.values()]
        return forward, flatten([as_node(each) for each in after.values()], given).program

    def compile(self) -> None:
        from dlplugins.backends.cpu.op_sequence import Stitch  # LLVM is slow to import.

        if self.forward is None:
            forward, backward = self.programs()
            self.forward, self.backward = Stitch(forward), Stitch(backward) if backward else None
        self.is_refused = any(each and each.calls_python for each in (self.forward, self.backward))
        self.is_ready = True


class Stitcher:
    """A context's pieces. Like all compiling, it goes by counts: of pieces seen, and of work lost."""

    def __init__(self) -> None:
        self._pieces: dict[Any, _Piece] = {}
        self._interpreted = 0

    def restart(self) -> None:
        """Pieces keep their code, but must earn its use again."""
        self._interpreted = 0
        for piece in self._pieces.values():
            piece.runs, piece.is_ready = 0, False

    def gradient(
        self,
        program: Program,
        inputs: Sequence[Value],
        sources: Collection[int],
        losses: int,
        shown: Sequence[int],
    ) -> list[Value] | None:
        """The values of the slots `shown`, then each source's delta, with the first `losses`
        outputs seeded by ones. None leaves the run to the interpreter.
        """
        steps = self._steps(program, sources)
        if steps is None or not self._is_ready({piece for _, piece, _ in steps}, len(steps)):
            return None
        return _run(program, steps, inputs, sources, losses, shown)

    def _steps(
        self, program: Program, sources: Collection[int]
    ) -> list[tuple[int, _Piece, Any]] | None:
        if len(self._pieces) > _MOST_PIECES:
            self._pieces.clear()
        kinds: list[Any] = []
        steps = []
        for slot, (op, slots, params, spec) in enumerate(program.instructions):
            if not slots:
                kinds.append((spec, slot in sources))
                continue
            pattern = None
            if len(slots) > 1 and len(set(slots)) < len(slots):
                distinct = tuple(dict.fromkeys(slots))
                pattern, slots = tuple(map(distinct.index, slots)), distinct
            key = (op, params, tuple([kinds[each] for each in slots]), spec, pattern)
            piece = self._pieces.get(key)
            if piece is None:
                if type(spec) is not Spec:
                    return None
                piece = self._pieces[key] = _Piece(*key)
            kinds.append(piece.kind)
            steps.append((slot, piece, slots))
        return steps

    def _is_ready(self, pieces: set[_Piece], operations: int) -> bool:
        missing = [piece for piece in pieces if not piece.is_ready]
        if missing:
            self._interpreted += operations
            for piece in missing:
                piece.runs += 1
            recur = all(piece.runs >= _RUNS_BEFORE_COMPILING for piece in missing)
            if not recur or self._interpreted < _PIECE_COST * len(missing):
                return False
            self._interpreted = 0
            for piece in missing:
                piece.compile()
        return not any(piece.is_refused for piece in pieces)


def _run(
    program: Program,
    steps: list[tuple[int, _Piece, Any]],
    inputs: Sequence[Value],
    sources: Collection[int],
    losses: int,
    shown: Sequence[int],
) -> list[Value] | None:
    """Buffer `n` is the value of slot `n`, and buffer `n + len(program)` is its delta."""
    from dlplugins.backends.cpu.op_sequence import run_stitches

    instructions, count = program.instructions, len(program)
    given = iter(inputs)
    leaves = {
        slot: np.ascontiguousarray(
            next(given) if op is INPUT else CONSTANT.evaluate(**dict(params))
        )
        for slot, (op, slots, params, _) in enumerate(instructions)
        if not slots
    }
    stitches: list[Any] = [piece.forward for _, piece, _ in steps]
    buffers = [buffer for slot, _, slots in steps for buffer in (*slots, slot)]
    reached = set(program.outputs[:losses])
    for slot, piece, slots in reversed(steps):
        if piece.reached and slot in reached:
            targets = [slots[at] for at in piece.reached]
            reached.update(targets)
            deltas = [count + target for target in targets]
            stitches.append(piece.backward)
            buffers += (*slots, slot, count + slot, *deltas, *deltas)

    sizes = [0] * (2 * count)
    for slot, piece, _ in steps:
        sizes[slot] = piece.nbytes
    for slot in reached:
        sizes[count + slot] = sizes[slot] or _room(instructions[slot][3])
    offsets = [0, *accumulate(sizes)]
    memory = np.zeros(offsets[-1] + CACHE_LINE, np.uint8)

    def view(buffer: int) -> Array:
        shape, dtype, _ = instructions[buffer % count][3]
        return (
            leaves[buffer].reshape(shape)
            if buffer in leaves
            else np.ndarray(shape, dtype, memory, offsets[buffer])
        )

    for slot in program.outputs[:losses]:
        seed = view(count + slot)
        seed += 1
    addresses = np.array(offsets, np.uintp) + memory.ctypes.data
    addresses[list(leaves)] = [leaf.__array_interface__["data"][0] for leaf in leaves.values()]
    if run_stitches(stitches, addresses[buffers]):
        return None
    return [
        *map(view, shown),
        *(view(count + slot) if slot in reached else None for slot in sources),
    ]


def _room(spec: Spec) -> int:
    return -(-spec.size * spec.dtype.itemsize // CACHE_LINE) * CACHE_LINE
