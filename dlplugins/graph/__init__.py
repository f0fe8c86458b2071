"""Nodes, programs, cells, the kinds of operation, and differentiation."""
