"""Turns IR into PTX, which the driver compiles for whichever GPU it finds."""

import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path

from llvmlite import binding

from dlplugins.backends.cuda.kernels import LIBRARY
from dlplugins.backends.cuda.target import Target
from dlplugins.backends.llvm.toolchain import holding_ctrl_c, run_passes

_TRIPLE = "nvptx64-nvidia-cuda"
# PTX for one architecture runs on all later ones. CUDA 13's libraries need 7.5.
_ARCHITECTURES = (90, 80, 75)
OLDEST_CAPABILITY = _ARCHITECTURES[-1]


@cache
def _machine(capability: int) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    architecture = next(each for each in _ARCHITECTURES if each <= capability)
    # From version 8.1, a kernel may take 32 KiB of parameters.
    nvptx = binding.Target.from_triple(_TRIPLE)
    return nvptx.create_target_machine(cpu=f"sm_{architecture}", features="+ptx81", opt=2)


def to_ptx(ir: str, target: Target, libdevice: Callable[[], str] | None) -> str:
    """`libdevice` gives the path of NVIDIA's mathematical library. With none, its calls stay open."""
    return holding_ctrl_c(partial(_compiled, ir, target, libdevice))


def _compiled(ir: str, target: Target, libdevice: Callable[[], str] | None) -> str:
    machine, context = _machine(target.capability), binding.create_context()
    with binding.parse_assembly(ir, context) as module:
        module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
        called = frozenset(re.findall(rf"^declare \w+ @({LIBRARY}\w+)", ir, re.MULTILINE))
        if called and libdevice:
            library = _library(libdevice(), called, target.capability)
            module.link_in(binding.parse_bitcode(library, context))
            for name in called:
                module.get_function(name).linkage = "internal"
        return str(machine.emit_assembly(module))


@lru_cache(maxsize=64)
def _library(path: str, functions: frozenset[str], capability: int) -> bytes:
    """The bitcode of these functions alone."""
    machine, context = _machine(capability), binding.create_context()
    with binding.parse_bitcode(Path(path).read_bytes(), context) as module:
        module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
        for each in (*module.functions, *module.global_variables):
            if not each.is_declaration:
                each.linkage = "external" if each.name in functions else "internal"
        run_passes(module, machine, "global_dead_code_eliminate")
        return bytes(module.as_bitcode())
