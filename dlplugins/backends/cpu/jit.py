"""Turns IR into machine code in this process."""

import weakref
from contextlib import ExitStack
from functools import partial

from llvmlite import binding

from dlplugins.backends.cpu.target import Target
from dlplugins.backends.llvm.toolchain import holding_ctrl_c, run_passes

_resources: dict["weakref.ref[MachineCode]", ExitStack] = {}


class MachineCode:
    """The code, with an LLVM context of its own, is freed by the first compilation after this is."""

    def __init__(self, ir: str, target: Target) -> None:
        holding_ctrl_c(partial(self._compile, ir, target))

    def _compile(self, ir: str, target: Target) -> None:
        _free_unused()
        # They close in reverse, as they must: the engine owns a module of the context.
        resources = _resources[weakref.ref(self)] = ExitStack()
        self._context = resources.enter_context(binding.create_context())
        module = resources.enter_context(binding.parse_assembly(ir, self._context))
        module.triple = target.triple
        family = binding.Target.from_triple(target.triple)
        machine = family.create_target_machine(target.cpu, target.features, opt=1, jit=True)
        module.data_layout = str(machine.target_data)
        # The emitter writes vectors, tiles and hoisting itself, so little is left to optimise.
        run_passes(module, machine, "always_inliner", "sroa")
        self._engine = resources.enter_context(binding.create_mcjit_compiler(module, machine))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))

    def keep_forever(self) -> None:
        self._engine.detach()
        self._context.detach()


def _free_unused() -> None:
    for code in list(_resources):
        if code() is None and (resources := _resources.pop(code, None)):
            resources.close()
