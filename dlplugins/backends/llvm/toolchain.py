"""Calls into llvmlite. Its objects have finalizers written in Python, which drop a Ctrl-C that falls
in them. So they are made and freed only while compiling, when Ctrl-C is held back.
"""

import signal
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from llvmlite import binding

T = TypeVar("T")


def holding_ctrl_c(action: Callable[[], T]) -> T:
    """Calls `action`, and only then the handler of a SIGINT that came meanwhile."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        return action()
    held: list[int] = []
    try:
        with suppress(ValueError):  # Not the main thread, which alone is interrupted.
            signal.signal(signal.SIGINT, lambda number, _: held.append(number))
        return action()
    finally:
        with suppress(ValueError):
            signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, None)


def run_passes(module: binding.ModuleRef, machine: binding.TargetMachine, *names: str) -> None:
    with (
        binding.create_pipeline_tuning_options(speed_level=1) as options,
        binding.create_pass_builder(machine, options) as builder,
        binding.create_new_module_pass_manager() as passes,
    ):
        for name in names:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, builder)
