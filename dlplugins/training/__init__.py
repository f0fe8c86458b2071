"""Datasets, the trainer and checkpoints."""
