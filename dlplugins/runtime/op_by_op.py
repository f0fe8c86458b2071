"""Runs a graph whose structure never repeats, from operations that do.

Each distinct operation is compiled alone, forward and backward. A run is then a list of those
kernels and of their buffers, which one native call walks.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from dlplugins.graph.arrays import CACHE_LINE, Array
from dlplugins.graph.differentiation import carries_delta, conform
from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import CONSTANT, INPUT, Op, as_node, input_node
from dlplugins.graph.program import Program, flatten
from dlplugins.graph.spec import Spec, Value
from dlplugins.runtime.policy import Policy
from dlplugins.runtime.protocols import Values

if TYPE_CHECKING:
    from dlplugins.backends.cpu.op_sequence import SequencedProgram

_MOST_KERNELS = 512

_Slots = Collection[int]
_Kind = tuple[Spec, bool]
"""An operand's spec, and whether it varies."""
_Signature = tuple[Op, Params, tuple[_Kind, ...], Spec, Sequence[int] | None]
"""Its last part says which operands are the same value."""
_Calls = list[tuple[int, "_Kernel", tuple[int, ...]]]
_Found = list[Array | None] | None


class _Kernel:
    """One operation on given specs."""

    def __init__(self, signature: _Signature) -> None:
        op, _, kinds, spec, _ = self._signature = signature
        self.varies = op.differentiable and carries_delta(spec) and any(v for _, v in kinds)
        self.kind = spec, self.varies
        self.nbytes = _room(spec)
        self.runs = 0
        self.forward: SequencedProgram | None = None
        self.backward: SequencedProgram | None = None
        self.is_ready = self.is_refused = False
        self.reached: list[int] = []
        """The distinct operands that its backward pass adds a delta to."""

    def programs(self) -> tuple[Program, Program | None]:
        """Forward takes the distinct operands. Backward takes those, the result and its delta, and
        the deltas so far, and gives the deltas after.
        """
        op, params, kinds, spec, pattern = self._signature
        inputs = [input_node(own) for own, _ in kinds]
        pattern = pattern or tuple(range(len(kinds)))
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
        from dlplugins.backends.cpu.op_sequence import SequencedProgram  # LLVM is slow to import.

        if self.forward is None:
            forward, backward = self.programs()
            self.backward = SequencedProgram(backward) if backward else None
            self.forward = SequencedProgram(forward)
        self.is_refused = any(each and each.calls_python for each in (self.forward, self.backward))
        self.is_ready = True


class OpByOp:
    """A context's kernels. The policy goes by how often each was seen, and by the work lost."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._kernels: dict[_Signature, _Kernel] = {}
        self._interpreted = 0

    def restart(self) -> None:
        """Kernels keep their code, but must earn its use again."""
        self._interpreted = 0
        for kernel in self._kernels.values():
            kernel.runs, kernel.is_ready = 0, False

    def gradient(self, program: Program, sources: _Slots) -> Callable[..., _Found] | None:
        """Gives `_run` for these, unless they are left to the interpreter."""
        calls = self._calls(program, sources)
        if calls is None or not self._is_ready({kernel for _, kernel, _ in calls}, len(calls)):
            return None
        return partial(_run, program, calls, sources)

    def _calls(self, program: Program, sources: _Slots) -> _Calls | None:
        if len(self._kernels) > _MOST_KERNELS:
            self._kernels.clear()
        kinds: list[_Kind] = []
        calls = []
        for slot, (op, slots, params, spec) in enumerate(program.instructions):
            if not slots:
                kinds.append((spec, slot in sources))
                continue
            pattern = None
            if len(slots) > 1 and len(set(slots)) < len(slots):
                distinct = tuple(dict.fromkeys(slots))
                pattern, slots = tuple(map(distinct.index, slots)), distinct
            key = (op, params, tuple([kinds[each] for each in slots]), spec, pattern)
            kernel = self._kernels.get(key)
            if kernel is None:
                if type(spec) is not Spec:
                    return None
                kernel = self._kernels[key] = _Kernel(key)
            kinds.append(kernel.kind)
            calls.append((slot, kernel, slots))
        return calls

    def _is_ready(self, kernels: set[_Kernel], operations: int) -> bool:
        missing = [kernel for kernel in kernels if not kernel.is_ready]
        if missing:
            self._interpreted += operations
            for kernel in missing:
                kernel.runs += 1
            runs = [kernel.runs for kernel in missing]
            if not self._policy.should_compile_operations(runs, self._interpreted):
                return False
            self._interpreted = 0
            for kernel in missing:
                kernel.compile()
        return not any(kernel.is_refused for kernel in kernels)


def _run(
    program: Program, calls: _Calls, sources: _Slots, inputs: Values, losses: int, shown: _Slots
) -> _Found:
    """The values of the slots `shown`, then each source's delta, with the first `losses` outputs
    seeded by ones; or None if a check failed.

    Buffer `n` is the value of slot `n`, and buffer `n + len(program)` is its delta.
    """
    from dlplugins.backends.cpu.op_sequence import run_sequence

    instructions, count = program.instructions, len(program)
    given = iter(inputs)
    leaves = {
        at: np.ascontiguousarray(next(given) if op is INPUT else CONSTANT.evaluate(**dict(params)))
        for at, (op, slots, params, _) in enumerate(instructions)
        if not slots
    }
    sequence: list[Any] = [kernel.forward for _, kernel, _ in calls]
    buffers = [buffer for slot, _, slots in calls for buffer in (*slots, slot)]
    reached = set(program.outputs[:losses])
    for slot, kernel, slots in reversed(calls):
        if kernel.reached and slot in reached:
            targets = [slots[at] for at in kernel.reached]
            reached.update(targets)
            deltas = [count + target for target in targets]
            sequence.append(kernel.backward)
            buffers += (*slots, slot, count + slot, *deltas, *deltas)

    sizes = [0] * (2 * count)
    for slot, kernel, _ in calls:
        sizes[slot] = kernel.nbytes
    for slot in reached:
        sizes[count + slot] = sizes[slot] or _room(instructions[slot][3])
    offsets = [0, *accumulate(sizes)]
    memory = np.zeros(offsets[-1] + CACHE_LINE, np.uint8)

    def view(buffer: int) -> Array:
        shape, dtype, _ = instructions[buffer % count][3]
        if buffer in leaves:
            return leaves[buffer].reshape(shape)
        return np.ndarray(shape, dtype, memory, offsets[buffer])

    for slot in program.outputs[:losses]:
        seed = view(count + slot)
        seed += 1
    addresses = np.array(offsets, np.uintp) + memory.ctypes.data
    addresses[list(leaves)] = [leaf.__array_interface__["data"][0] for leaf in leaves.values()]
    if run_sequence(sequence, addresses[buffers]):
        return None
    return [*map(view, shown), *(view(count + at) if at in reached else None for at in sources)]


def _room(spec: Spec) -> int:
    return -(-spec.size * spec.dtype.itemsize // CACHE_LINE) * CACHE_LINE
