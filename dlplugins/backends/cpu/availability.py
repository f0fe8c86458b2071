"""Finds out whether native code can be made here, before anything else imports LLVM."""

from functools import cache

from dlplugins.core.errors import DeviceError


@cache
def require_native_code() -> None:
    try:
        from llvmlite import binding

        binding.initialize_native_target()
        binding.Target.from_triple(binding.get_process_triple())
        # LLVM would load code into memory that cannot run it, and the first call would crash.
        binding.check_jit_execution()
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            f"Native code cannot be made in this process: {str(error).strip().rstrip('.')}. "
            'Pass `machine="numpy"` to `new`, which needs none.'
        ) from error
