"""JAX on the research jobs, one to a module."""

import jax

# By default, what compiles within a second is left out of the cache on disk.
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
