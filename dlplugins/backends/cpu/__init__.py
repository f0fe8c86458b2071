"""The CPU backend: `schedule` tiles stages, `emitter` and `launcher` write their LLVM IR, `jit`
compiles it, and `executable` runs it on the thread `pool`.
"""
