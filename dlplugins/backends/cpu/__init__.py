"""The native machine for processors: schedules, LLVM IR, and a pool of threads."""
