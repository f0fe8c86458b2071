"""Functions from layers to layers: derivatives and substitution."""
