"""Who competes. Tasks name these modules as text, so that a process imports one framework only."""

TORCH_EAGER = "torch-eager"
TORCH_COMPILE = "torch-compile"
TORCH_GRAPH = "torch-graph"
JAX = "jax"
PYTENSOR = "pytensor"
AUTOGRAD = "autograd"
SKLEARN = "scikit-learn"

COMPILED = "compiled"
PLAIN = "plain"
FIT = "fit"
