"""Eager PyTorch on the research jobs, one to a module."""
