"""Turns a program of primitives into stages.

Elementwise work and views stay lazy. A value goes to memory only when it is used twice, is
repeated by broadcasting, or feeds a product.
"""
