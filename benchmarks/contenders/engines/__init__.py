"""Inference engines, on PyTorch's model as exported for the one shape that is timed."""
