"""LLVM IR as text, for any device. An elementwise primitive's code goes in `functions`."""
