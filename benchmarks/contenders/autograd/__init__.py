"""Autograd's contenders."""
