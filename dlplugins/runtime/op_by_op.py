"""Runs a graph whose structure never repeats, from operations that do.

Each distinct operation is compiled alone, forward and backward, for whichever of its sizes vary.
A run is then a list of those kernels and of their buffers, which one native call walks.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from dlplugins.backends.cpu.availability import require_native_code
from dlplugins.backends.interface import COMPILING
from dlplugins.graph.arrays import CACHE_LINE, Array
from dlplugins.graph.differentiation import carries_delta, conform
from dlplugins.graph.node import Node, Params
from dlplugins.graph.op import CONSTANT, INPUT, Op, as_node, input_node
from dlplugins.graph.program import Instruction, Program, flatten
from dlplugins.graph.sizes import ShapeEnv
from dlplugins.graph.skeleton import split
from dlplugins.graph.spec import Spec, Value
from dlplugins.graph.variants import Variants
from dlplugins.runtime.native_call import executables
from dlplugins.runtime.policy import Policy
from dlplugins.runtime.protocols import Values

if TYPE_CHECKING:
    from dlplugins.backends.cpu.op_sequence import Entry

_MOST_KERNELS = 4096

_Slots = Collection[int]
_Kind = tuple[Spec, bool]
"""An operand's spec, and whether it varies."""
_Signature = tuple[Op, Params, tuple[_Kind, ...], Spec, Sequence[int] | None]
"""Its last part says which operands are the same value."""
_Calls = list[tuple[int, "_Kernel", tuple[int, ...]]]
_Found = list[Array | None] | None


class _Passes:
    """The code of one operation, forward and backward.

    Forward takes the distinct operands. Backward takes those, the result and its delta, and the
    deltas so far, and gives the deltas after.
    """

    def __init__(
        self, forward: Program, wanted: Sequence[bool] | None, env: ShapeEnv | None
    ) -> None:
        require_native_code()
        from dlplugins.backends.cpu.op_sequence import SequencedProgram  # LLVM is slow to import.

        self.reached: list[int] = []
        """The distinct operands that its backward pass adds a delta to."""
        programs = [forward] if wanted is None else [forward, self._backward(forward, wanted)]
        with COMPILING:
            self._code = [SequencedProgram(each, env, executables.get) for each in programs]
        self.calls_python = any(each.calls_python for each in self._code)

    def _backward(self, forward: Program, wanted: Sequence[bool]) -> Program:
        op, slots, params, spec = forward.instructions[-1]
        inputs = list(map(input_node, forward.input_specs))
        out, seed = input_node(spec), input_node(spec)
        operands = [inputs[at] for at in slots]
        _, pull = op.linearize(operands, [wanted[at] for at in slots], dict(params), out)
        so_far: dict[int, Node] = {}
        after: dict[int, Value] = {}
        for at, delta in zip(slots, pull(seed), strict=True):
            if delta is not None and wanted[at]:
                start = so_far.setdefault(at, input_node(inputs[at].spec))
                after[at] = after.get(at, start) + conform(delta, start.spec)
        self.reached = list(after)
        given = [*inputs, out, seed, *so_far.values()]
        return flatten([as_node(each) for each in after.values()], given).program

    def entries(self, values: Sequence[int]) -> "list[Entry] | None":
        found = [entry for each in self._code if (entry := each.entry(values))]
        return found if len(found) == len(self._code) else None


class _Operation(Variants[_Passes]):
    """An operation on any sizes."""

    runs = 0
    """In how many graphs it has had no code, since it last had some made."""


class _Kernel:
    """An operation on given specs."""

    def __init__(self, signature: _Signature) -> None:
        op, params, kinds, spec, pattern = signature
        varies = op.differentiable and carries_delta(spec) and any(v for _, v in kinds)
        self.kind, self.nbytes = (spec, varies), _room(spec)
        self.wanted = tuple(v for _, v in kinds) if varies else None
        inputs: list[Instruction] = [(INPUT, (), (), own) for own, _ in kinds]
        last = (op, tuple(pattern or range(len(kinds))), params, spec)
        self.program = Program((*inputs, last), (len(inputs),))
        self.split = split(self.program)
        self.forward: Entry | None = None
        self.backward: Entry | None = None
        self.reached: list[int] = []
        self.is_refused = False

    def take(self, passes: _Passes, values: Sequence[int]) -> bool:
        """Runs on that code from now on, if it can."""
        if entries := passes.entries(values):
            self.forward, self.backward = entries[0], entries[-1]
            self.reached, self.is_refused = passes.reached, passes.calls_python
        return bool(entries)

    def share(self, operation: _Operation) -> bool:
        return any(self.take(each.made, values) for each, values in operation.fitting(self.split))

    def compile(self, operation: _Operation) -> None:
        operation.samples.note(self.split)
        if operation.can_grow:
            operation.add(
                self.program, lambda x: _Passes(x.program, self.wanted, x.env), _Passes.entries
            )
        if not self.share(operation):
            self.take(_Passes(self.program, self.wanted, None), ())


class OpByOp:
    """A context's kernels. The policy goes by how often each was seen, and by the work lost."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.restart()

    def restart(self) -> None:
        """Code that was made is found again, once its use has been earned."""
        self._kernels: dict[_Signature, _Kernel] = {}
        self._operations: dict[Hashable, _Operation] = {}
        self._interpreted = 0

    def gradient(self, program: Program, sources: _Slots) -> Callable[..., _Found] | None:
        """Gives `_run` for these, unless they are left to the interpreter."""
        calls = self._calls(program, sources)
        if calls is None or not self._is_ready(
            dict.fromkeys([each[1] for each in calls]), len(calls)
        ):
            return None
        return partial(_run, program, calls, sources)

    def _calls(self, program: Program, sources: _Slots) -> _Calls | None:
        if len(self._kernels) > _MOST_KERNELS:
            self._kernels.clear()
        if len(self._operations) > _MOST_KERNELS:
            self._operations.clear()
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

    def _is_ready(self, kernels: Collection[_Kernel], count: int) -> bool:
        missing: dict[_Operation, list[_Kernel]] = {}
        for kernel in [each for each in kernels if each.forward is None]:
            key = kernel.split.skeleton, kernel.wanted
            operation = self._operations.get(key) or self._operations.setdefault(key, _Operation())
            if not kernel.share(operation):
                operation.samples.note(kernel.split)
                missing.setdefault(operation, []).append(kernel)
        if missing:
            self._interpreted += count
            for operation in missing:
                operation.runs += 1
            # Code that cannot be shared is made for each size, so each must be paid for.
            runs = [x.runs for x, own in missing.items() for _ in own[: 1 if x.can_grow else None]]
            if not self._policy.should_compile_operations(runs, self._interpreted):
                return False
            self._interpreted = 0
            for operation, own in missing.items():
                operation.runs = 0
                for kernel in own:
                    if not kernel.share(operation):
                        kernel.compile(operation)
        return not any(kernel.is_refused for kernel in kernels)

    def serves(self, program: Program, sources: _Slots) -> bool:
        """Whether each of its operations has code. Nothing is counted."""

        def has_code(key: _Signature, kernel: _Kernel) -> bool:
            if (known := self._kernels.get(key)) and known.forward is not None:
                return not known.is_refused
            operation = self._operations.get((kernel.split.skeleton, kernel.wanted))
            return bool(operation and kernel.share(operation) and not kernel.is_refused)

        blank = OpByOp(self._policy)
        calls = blank._calls(program, sources)
        return bool(calls) and all(has_code(*each) for each in blank._kernels.items())


def _run(
    program: Program, calls: _Calls, sources: _Slots, inputs: Values, losses: int, shown: _Slots
) -> _Found:
    """The values of the slots `shown`, then each source's delta, with the first `losses` outputs
    seeded by ones; or None if a check failed.

    Buffer `n` is the value of slot `n`, and buffer `n + len(program)` is its delta.
    """
    from dlplugins.backends.cpu.op_sequence import data_addresses, run_sequence

    instructions, count = program.instructions, len(program)
    given = iter(inputs)
    leaves = {
        at: np.ascontiguousarray(next(given) if op is INPUT else CONSTANT.evaluate(**dict(params)))
        for at, (op, slots, params, _) in enumerate(instructions)
        if not slots
    }
    sequence: list[Any] = []
    buffers: list[int] = []
    sizes = [0] * (2 * count)
    for slot, kernel, slots in calls:
        sequence.append(kernel.forward)
        buffers += slots
        buffers.append(slot)
        sizes[slot] = kernel.nbytes
    reached = set(program.outputs[:losses])
    for slot, kernel, slots in reversed(calls):
        if kernel.reached and slot in reached:
            deltas = []
            for at in kernel.reached:
                reached.add(slots[at])
                deltas.append(count + slots[at])
            sequence.append(kernel.backward)
            buffers += (*slots, slot, count + slot, *deltas, *deltas)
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
    addresses[list(leaves)] = data_addresses(tuple(leaves.values()))
    if run_sequence(sequence, addresses[buffers]):
        return None
    return [*map(view, shown), *(view(count + at) if at in reached else None for at in sources)]


def _room(spec: Spec) -> int:
    return -(-spec.size * spec.dtype.itemsize // CACHE_LINE) * CACHE_LINE
