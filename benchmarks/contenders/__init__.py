"""Who competes. Tasks name these modules as text, so that a process imports one framework only."""

TORCH_EAGER = "torch-eager"
TORCH_COMPILE = "torch-compile"
JAX = "jax"
PYTENSOR = "pytensor"
AUTOGRAD = "autograd"
SKLEARN = "scikit-learn"

COMPILED = "compiled"
PLAIN = "plain"
FIT = "fit"
