"""Runs a CUDA plan: its kernels are loaded once, and replayed as a graph."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from toolz import partitionby

from dlplugins.backends.cuda.gpu import Action, DeviceArray, Gpu
from dlplugins.backends.cuda.launches import Guards, Launch, Scheduled
from dlplugins.backends.cuda.plan import Plan
from dlplugins.backends.cuda.products import Gemm
from dlplugins.backends.cuda.ptx import to_ptx
from dlplugins.backends.cuda.workspace import Workspace
from dlplugins.compiler.loop_ir import Buffer, Callback, Loop
from dlplugins.core.caches import RecentlyUsed
from dlplugins.graph.spec import BOOL

_MOST_CAPTURED = 50_000
"""A longer loop is launched a kernel at a time, since a graph holds every turn."""
_BINDINGS_KEPT = 16


class _Call(NamedTuple):
    """A callback, and where its buffers and its guards are."""

    callback: Callback
    addresses: dict[Buffer, int]
    guards: Guards


@dataclass
class _Binding:
    """What to do when everything lies at these addresses."""

    arena: int
    addresses: dict[Buffer, int]
    graphs: list[Action | _Call] | None = None
    """One, unless callbacks cut it up. They are captured when the addresses come a second time."""


_Bindings = dict[Workspace, _Binding]
Cells = Sequence[DeviceArray]


class Executable:
    """A plan, loaded on a GPU. The caller holds the lock on cells."""

    def __init__(self, plan: Plan, gpu: Gpu, tf32: bool) -> None:
        self.plan, self.gpu, self._tf32 = plan, gpu, tf32
        with gpu:
            self._idle = [Workspace(plan, gpu)]
            # Before compiling, so that too little memory is a quick error.
            gpu.spare_arena = gpu.take_arena(plan.memory.arena_bytes)
            ir, names = plan.kernels()
            kernels = gpu.load(to_ptx(ir, plan.target, gpu.libdevice), names) if names else []
        self._kernels = dict(zip(plan.launches, kernels, strict=True))
        self._constants = {buffer: gpu.holding(data) for buffer, data in plan.constants.items()}
        self._bindings: RecentlyUsed[_Bindings] = RecentlyUsed(_BINDINGS_KEPT)

    def bind(self, cells: Cells) -> Callable[[Sequence[Any]], int]:
        """Gives a function of the arguments and the results, which returns 0 unless a check failed."""
        bindings = self._bindings.get(tuple([each.address for each in cells]), dict)
        return partial(self._run, cells, bindings)

    def _run(self, cells: Cells, bindings: _Bindings, arrays: Sequence[Any]) -> int:
        gpu = self.gpu
        with gpu:
            stream = gpu.stream()
            workspace = self._idle.pop() if self._idle else Workspace(self.plan, gpu)
            arena, binding = gpu.take_arena(self.plan.memory.arena_bytes), bindings.get(workspace)
            try:
                if binding is None or binding.arena != arena.address:
                    addresses = self.addresses(cells, workspace, arena.address)
                    binding = bindings[workspace] = _Binding(arena.address, addresses)
                elif binding.graphs is None and self.plan.actions <= _MOST_CAPTURED:
                    binding.graphs = self._captured(binding.addresses)
                _borrowed = workspace.take(arrays, binding.addresses)
                actions = binding.graphs or self.actions(self.plan.statements, binding.addresses)
                for action in actions:
                    if not isinstance(action, _Call):
                        action(stream)
                    elif not self._call_back(action, workspace):
                        break
            finally:
                stream.synchronize()
                gpu.runs += 1
                gpu.spare_arena = arena
                self._idle.append(workspace)
            failed: int = workspace.status[0]
            if not failed:
                workspace.give(arrays, binding.addresses)
        return failed

    def _captured(self, addresses: dict[Buffer, int]) -> list[Action | _Call]:
        graphs: list[Action | _Call] = []
        for run in partitionby(callable, self.actions(self.plan.statements, addresses)):
            graphs += [self.gpu.captured(run)] if callable(run[0]) else run
        return graphs

    def addresses(self, cells: Cells, workspace: Workspace, arena: int) -> dict[Buffer, int]:
        held = self._constants | dict(zip(self.plan.cells, cells, strict=True))
        return workspace.addresses(arena) | {buffer: each.address for buffer, each in held.items()}

    def actions(
        self, body: Sequence[Scheduled], addresses: dict[Buffer, int], guards: Guards = ()
    ) -> Iterator[Action | _Call]:
        for statement in body:
            if isinstance(statement, Loop):
                inner = (*guards, statement.guard) if statement.guard else guards
                for turn in range(statement.length):
                    for buffer, parent, size, first, direction, slots, period in statement.slices:
                        slot = (first + turn // period * direction) % slots
                        start = slot * size * buffer.dtype.itemsize
                        addresses[buffer] = addresses[parent] + start
                    yield from self.actions(statement.body, addresses, inner)
                continue
            own = [addresses[buffer] for buffer in statement.buffers()]
            if isinstance(statement, Launch):
                sizes = (statement.blocks,), (self.plan.target.threads,)
                pointers = tuple(map(np.uint64, own))
                yield partial(self._kernels[statement], *sizes, pointers, statement.shared_bytes)
            elif isinstance(statement, Gemm):
                yield partial(self.gpu.blas.multiply, statement, own, self._tf32)
            else:
                used = (*statement.buffers(), *guards)
                yield _Call(statement, {each: addresses[each] for each in used}, guards)

    def _call_back(self, call: _Call, workspace: Workspace) -> bool:
        """Python never sees values that follow a failed check."""
        gpu, (callback, addresses, guards) = self.gpu, call
        gpu.stream().synchronize()
        if workspace.status[0]:
            return False
        if all(gpu.download(addresses[guard], (), BOOL) for guard in guards):
            inputs = [(gpu.download(addresses[b], *spec[:2]), spec) for b, spec in callback.inputs]
            with np.errstate(all="ignore"):
                results = callback.function(*(x.item() if spec.weak else x for x, spec in inputs))
                for (buffer, spec), result in zip(callback.outputs, results, strict=True):
                    gpu.upload(addresses[buffer], result, spec.shape, spec.dtype)
        return True
