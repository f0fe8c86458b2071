"""dlplugins on a cache that a compiled function keeps in a shared variable."""

from benchmarks.harness.calling import Call
from benchmarks.tasks.families import Array
from benchmarks.tasks.kernels import CacheWrite
from dlplugins import add_update, create_shared_variable, symbolic


def write_cache(task: CacheWrite) -> Call:
    cache, writes = create_shared_variable(task.empty_cache()), task.writes()

    @symbolic
    def write(position: Array, row: Array) -> Array:
        written = cache.at[:, position].set(row)
        add_update(cache, written)
        return written[:, position - 1]

    compiled = write.compile()
    return lambda: compiled(*next(writes))
