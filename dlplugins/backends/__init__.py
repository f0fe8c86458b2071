"""Code generation and execution for each kind of device, over a shared writer of LLVM IR."""
