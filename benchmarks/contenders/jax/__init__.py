"""JAX's contenders."""

import jax

# Every result is waited for, so handing the work to another thread only adds a wake-up.
jax.config.update("jax_cpu_enable_async_dispatch", False)
