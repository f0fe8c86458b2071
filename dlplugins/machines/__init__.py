"""What runs programs: the NumPy interpreter, and a compiler from programs to native code."""
