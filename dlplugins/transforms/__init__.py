"""Functions from layers to layers: derivatives, substitution, batching and loops."""
