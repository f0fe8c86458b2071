"""Turns a Program of primitives into the loop IR. A new primitive's rule goes in `rules.RULES`.

Elementwise work and views stay lazy. A value goes to memory only when it is used twice, is
repeated by broadcasting, or feeds a product.
"""
