"""PyTensor's contenders."""
