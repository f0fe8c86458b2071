"""The CUDA machine, from a plan to an executable that replays it as a graph."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from dlplugins.backends.cuda.gpu import Action, DeviceArray, Gpu
from dlplugins.backends.cuda.launches import Launch
from dlplugins.backends.cuda.plan import Plan
from dlplugins.backends.cuda.products import Product
from dlplugins.backends.cuda.ptx import to_ptx
from dlplugins.backends.cuda.workspace import Workspace
from dlplugins.compiler.loop_ir import Buffer, Callback, Loop
from dlplugins.core.caches import RecentlyUsed
from dlplugins.graph.spec import BOOL, Value

_MOST_CAPTURED = 50_000
"""A longer loop is launched a kernel at a time, since a graph holds every turn."""
_BINDINGS_KEPT = 16


class _Call(NamedTuple):
    """A callback, and where its buffers and its guards are."""

    callback: Callback
    addresses: dict[Buffer, int]
    guards: tuple[Buffer, ...]


@dataclass
class _Script:
    """What to do when everything lies at these addresses."""

    arena: int
    addresses: dict[Buffer, int]
    graphs: list[Any] | None = None
    """One, unless callbacks cut it up. They are captured when the addresses come a second time."""


class Executable:
    """The caller holds the lock on cells."""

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
        self._scripts: RecentlyUsed[dict[Workspace, _Script]] = RecentlyUsed(_BINDINGS_KEPT)

    def bind(self, cells: Sequence[DeviceArray]) -> Callable[[Sequence[Value]], int]:
        """Gives a function of the arguments and the results, which returns 0 unless a check failed."""
        scripts = self._scripts.get(tuple([each.address for each in cells]), dict)
        return partial(self._run, cells, scripts)

    def _run(
        self,
        cells: Sequence[DeviceArray],
        scripts: dict[Workspace, _Script],
        arrays: Sequence[Value],
    ) -> int:
        gpu = self.gpu
        with gpu:
            stream = gpu.stream()
            space = self._idle.pop() if self._idle else Workspace(self.plan, gpu)
            arena, script = gpu.take_arena(self.plan.memory.arena_bytes), scripts.get(space)
            try:
                if script is None or script.arena != arena.address:
                    addresses = self.addresses(cells, space, arena.address)
                    script = scripts[space] = _Script(arena.address, addresses)
                elif script.graphs is None and self.plan.actions <= _MOST_CAPTURED:
                    script.graphs = self._captured(script.addresses)
                _borrowed = space.take(arrays, script.addresses)
                actions: Any = script.graphs or self.actions(self.plan.steps, script.addresses)
                for action in actions:
                    if type(action) is not _Call:
                        action(stream)
                    elif not self._call_back(action, space):
                        break
            finally:
                stream.synchronize()
                gpu.runs += 1
                gpu.spare_arena = arena
                self._idle.append(space)
            failed: int = space.status[0]
            if not failed:
                space.give(arrays, script.addresses)
        return failed

    def _captured(self, addresses: dict[Buffer, int]) -> list[Any]:
        graphs: list[Any] = []
        actions = self.actions(self.plan.steps, addresses)
        for is_call, run in groupby(actions, lambda action: type(action) is _Call):
            together: list[Any] = list(run)
            graphs += together if is_call else [self.gpu.captured(together)]
        return graphs

    def addresses(
        self, cells: Sequence[DeviceArray], space: Workspace, arena: int
    ) -> dict[Buffer, int]:
        held = self._constants | dict(zip(self.plan.cells, cells, strict=True))
        return space.addresses(arena) | {buffer: each.address for buffer, each in held.items()}

    def actions(
        self, steps: Sequence[Any], addresses: dict[Buffer, int], guards: tuple[Buffer, ...] = ()
    ) -> Iterator[Action | _Call]:
        for step in steps:
            if isinstance(step, Loop):
                inner = (*guards, step.guard) if step.guard else guards
                for turn in range(step.length):
                    for buffer, parent, size, first, direction, slots in step.slices:
                        start = (first + turn * direction) % slots * size * buffer.dtype.itemsize
                        addresses[buffer] = addresses[parent] + start
                    yield from self.actions(step.body, addresses, inner)
                continue
            own = [addresses[buffer] for buffer in step.buffers()]
            if isinstance(step, Launch):
                sizes = (step.blocks,), (self.plan.target.threads,)
                pointers = tuple(map(np.uint64, own))
                yield partial(self._kernels[step], *sizes, pointers, step.shared_bytes)
            elif isinstance(step, Product):
                yield partial(self.gpu.blas.multiply, step, own, self._tf32)
            else:
                yield _Call(
                    step, {each: addresses[each] for each in (*step.buffers(), *guards)}, guards
                )

    def _call_back(self, call: _Call, space: Workspace) -> bool:
        """Python never sees values that follow a failed check."""
        gpu, (callback, addresses, guards) = self.gpu, call
        gpu.stream().synchronize()
        if space.status[0]:
            return False
        if all(gpu.download(addresses[guard], (), BOOL) for guard in guards):
            inputs = [(gpu.download(addresses[b], *spec[:2]), spec) for b, spec in callback.inputs]
            with np.errstate(all="ignore"):
                results = callback.function(*(x.item() if spec.weak else x for x, spec in inputs))
                for (buffer, spec), result in zip(callback.outputs, results, strict=True):
                    gpu.upload(addresses[buffer], result, spec.shape, spec.dtype)
        return True
