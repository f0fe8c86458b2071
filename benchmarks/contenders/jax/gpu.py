"""JAX on a GPU, in true float32."""

import jax

from benchmarks.contenders.jax import steps
from benchmarks.suites.gpu import OnGpu

jax.config.update("jax_default_matmul_precision", "highest")


class Jitted(steps.Jitted):
    def __init__(self, task: OnGpu) -> None:
        if jax.default_backend() != "gpu":
            raise RuntimeError("JAX has no GPU backend")
        super().__init__(task.workload)
