"""Turns IR into machine code in this process."""

from typing import Any

from llvmlite import binding

from dlplugins.machines.cpu.target import Target


class MachineCode:
    """The code lives as long as this object. Each has its own LLVM context, which goes with it."""

    def __init__(self, ir: str, target: Target) -> None:
        self._context = binding.create_context()
        module = binding.parse_assembly(ir, self._context)
        module.triple = target.triple
        machine = binding.Target.from_triple(target.triple).create_target_machine(
            cpu=target.cpu, features=target.features, opt=1, jit=True
        )
        module.data_layout = str(machine.target_data)
        _promote_variables(module, machine)
        self._engine = binding.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))

    def keep_forever(self) -> None:
        self._engine.detach()
        self._context.detach()

    def __del__(self) -> None:
        # The engine owns a module of the context, so it must go first.
        for resource in ("_engine", "_context"):
            vars(self).pop(resource, None)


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
