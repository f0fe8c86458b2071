"""Benchmarks of one whole training step, against PyTorch, JAX and PyTensor."""
