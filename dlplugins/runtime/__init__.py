"""The Executor: steps, evaluation, when to compile, the JIT cache and diagnosis."""
