"""Code generation and execution: a package for each kind of device, over a shared `llvm`.

A new backend is a package with a `Target` that describes the device, a `Plan` that runs the
compiler's passes and its own `schedule` on a Program, and an `Executable` that runs the plan.
"""
