"""Functions whose body runs once for each signature, after which calls go straight to native code."""
