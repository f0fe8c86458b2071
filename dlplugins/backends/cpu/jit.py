"""Turns IR into machine code in this process."""

import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any

from llvmlite import binding

from dlplugins.backends.cpu.target import Target
from dlplugins.backends.llvm.interrupts import holding_ctrl_c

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
        machine = binding.Target.from_triple(target.triple).create_target_machine(
            cpu=target.cpu, features=target.features, opt=1, jit=True
        )
        module.data_layout = str(machine.target_data)
        _promote_variables(module, machine)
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


def _promote_variables(module: Any, machine: Any) -> None:
    """The emitter writes vectors, tiles and hoisting itself, so little is left to optimise."""
    with (
        binding.create_pipeline_tuning_options(speed_level=1) as options,
        binding.create_pass_builder(machine, options) as builder,
        binding.create_new_module_pass_manager() as passes,
    ):
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.run(module, builder)
