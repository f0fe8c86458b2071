"""LLVM IR as text, and the arithmetic of stages in it. Nothing here knows the processor."""
