"""The type class, the Factory, trees, hooks and errors: nothing about arrays."""
