"""Turns IR into machine code in this process."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from llvmlite import binding

from dlplugins.backends import disk_cache
from dlplugins.backends.cpu.target import Target, host
from dlplugins.backends.fingerprint import fingerprint
from dlplugins.backends.llvm.pieces import Piece
from dlplugins.backends.llvm.toolchain import emit_side_by_side, holding_ctrl_c, run_passes

_resources: dict["weakref.ref[MachineCode]", ExitStack] = {}


def _machine(target: Target, is_optimised: bool = True) -> binding.TargetMachine:
    family = binding.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, int(is_optimised), jit=True)


def object_code(pieces: Sequence[Piece], target: Target) -> list[bytes]:
    """An object file for each."""

    def emit() -> list[bytes]:
        with ExitStack() as resources:
            jobs = []
            for text, is_optimised in pieces:
                context = resources.enter_context(binding.create_context())
                module = resources.enter_context(binding.parse_assembly(text, context))
                machine = resources.enter_context(_machine(target, is_optimised))
                module.triple, module.data_layout = target.triple, str(machine.target_data)
                # The emitter writes vectors, tiles and hoisting itself, so little is left to optimise.
                run_passes(module, machine, "always_inliner", "sroa")
                jobs.append((machine, module))
            return emit_side_by_side(jobs, target.threads)

    return holding_ctrl_c(emit)


def support_code(ir: str) -> bytes:
    """For the fixed code that runs kernels, which every process needs."""
    key = fingerprint(ir, None, host())
    code = key and disk_cache.read(key)
    if not code:
        code = object_code([Piece(ir, True)], host())[0]
        if key:
            disk_cache.write(key, code)
    return code


class MachineCode:
    """Loaded code, with an LLVM context of its own. The first load after it has gone frees it."""

    def __init__(self, code: Sequence[bytes], target: Target) -> None:
        holding_ctrl_c(partial(self._load, code, target))

    def _load(self, code: Sequence[bytes], target: Target) -> None:
        _free_unused()
        # They close in reverse, as they must: the engine owns a module of the context.
        resources = _resources[weakref.ref(self)] = ExitStack()
        self._context = resources.enter_context(binding.create_context())
        module = resources.enter_context(binding.parse_assembly("", self._context))
        module.triple = target.triple
        resources.callback(len, code)  # LLVM reads the bytes where they lie.
        self._engine = resources.enter_context(
            binding.create_mcjit_compiler(module, _machine(target))
        )
        for each in code:
            self._engine.add_object_file(binding.ObjectFileRef.from_data(each))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_global_value_address(name))

    def keep_forever(self) -> None:
        self._engine.detach()
        self._context.detach()


def _free_unused() -> None:
    for code in list(_resources):
        if code() is None and (resources := _resources.pop(code, None)):
            resources.close()
