"""Stores that pass the caches by, which saves reading each line before it is written.

Other threads see them after the atomic operation that ends their task.
"""

from dlplugins.backends.llvm.vectors import Vector
from dlplugins.compiler.loop_ir import Access, MemorySpace, Stage, Write
from dlplugins.graph.arrays import CACHE_LINE

# A stage whose arguments are this large would push its own results out of the last cache.
_STREAMED_FROM = 40 * 1024 * 1024


def streamed_targets(stage: Stage) -> list[Access]:
    """Of a nest's stage: the large results, such as an updated weight, that it writes in whole lines."""
    walked = {
        e.buffer for e in stage.in_memory if e.buffer.home is MemorySpace.ARGUMENT and not e.via
    }
    if sum(buffer.nbytes for buffer in walked) < _STREAMED_FROM:
        return []
    return [
        target
        for target, _, mode in stage.stores
        if mode is Write.SET and target.dtype.kind == "f" and _fills_lines(stage, target)
        if target.buffer in walked and target.buffer.nbytes >= _STREAMED_FROM // 10
    ]


def _fills_lines(stage: Stage, target: Access) -> bool:
    """Memory is slow to take part of a line."""
    *outer, columns = range(stage.rank)
    strides = [target.strides[axis] for axis in outer if stage.extents[axis] > 1]
    run = stage.extents[columns]
    if stage.body is None and strides[-1:] == [run]:  # Each vector follows the last.
        run = strides.pop() * next(n for n in stage.extents[:columns][::-1] if n > 1)
    steps = (target.offset, run, *strides)
    return target.is_contiguous(columns) and not any(
        step * target.dtype.itemsize % CACHE_LINE for step in steps
    )


def stream(value: Vector, pointer: str) -> None:
    """The instruction faults unless it is aligned, which a caller's array need not be."""
    code, nbytes = value.code, value.width * value.dtype.itemsize
    alignment = min(nbytes & -nbytes, CACHE_LINE)
    excess = code.pure(f"and i64 {code.pure(f'ptrtoint ptr {pointer} to i64')}, {alignment - 1}")
    with code.when(code.pure(f"icmp eq i64 {excess}, 0")):
        code.do(f"store {value}, ptr {pointer}, align {alignment}, !nontemporal !{{i32 1}}")
    with code.when(code.pure(f"icmp ne i64 {excess}, 0")):
        code.do(f"store {value}, ptr {pointer}, align 1")
