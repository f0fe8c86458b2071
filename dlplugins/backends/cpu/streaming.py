"""Stores that pass the caches by, which saves reading each line before it is written.

Other threads see them after the atomic operation that ends their task: on x86 any locked
instruction drains them, and Arm orders them as it does other stores.
"""

from dlplugins.backends.cpu.caches import caches
from dlplugins.backends.llvm.vectors import Vector
from dlplugins.compiler.loop_ir import Access, MemorySpace, Stage, Write
from dlplugins.graph.arrays import CACHE_LINE
from dlplugins.graph.sizes import varies

# A stage whose arguments are this large would push its own results out of the last cache.
_STREAMED_FROM = caches().last * 5 // 4


def streamed_targets(stage: Stage) -> list[Access]:
    """The large results, such as an updated weight, that a nest's stage writes in whole lines."""
    direct = (each.buffer for each in stage.in_memory if not each.indices)
    walked = {buffer for buffer in direct if buffer.space is MemorySpace.ARGUMENT}
    nbytes = sum(buffer.nbytes for buffer in walked)
    if varies(nbytes, *stage.extents) or stage.limits or nbytes < _STREAMED_FROM:
        return []
    large = {b for b in walked if b.dtype.kind == "f" and b.nbytes >= _STREAMED_FROM // 10}
    large -= {load.buffer for load in stage.loads}  # What is changed in place is in cache already.
    return [to for to in stage.targets(Write.SET) if to.buffer in large and _fills_lines(stage, to)]


def _fills_lines(stage: Stage, target: Access) -> bool:
    """Whether a target is written in whole lines: memory is slow to take part of one."""
    *outer, columns = range(stage.rank)
    strides = [target.strides[axis] for axis in outer if stage.extents[axis] > 1]
    run = stage.extents[columns]
    if stage.body is None and strides[-1:] == [run]:  # Each vector follows the last.
        run = strides.pop() * next(n for n in stage.extents[:columns][::-1] if n > 1)
    excess = (n * target.dtype.itemsize % CACHE_LINE for n in (target.offset, run, *strides))
    return target.is_contiguous(columns) and not any(excess)


def stream(value: Vector, pointer: str) -> None:
    """A non-temporal store. That faults unless aligned, which a caller's array need not be."""
    code, nbytes = value.code, value.width * value.dtype.itemsize
    alignment = min(nbytes & -nbytes, CACHE_LINE)
    excess = code.pure(f"and i64 {code.pure(f'ptrtoint ptr {pointer} to i64')}, {alignment - 1}")
    with code.when(code.pure(f"icmp eq i64 {excess}, 0")):
        code.do(f"store {value}, ptr {pointer}, align {alignment}, !nontemporal !{{i32 1}}")
    with code.when(code.pure(f"icmp ne i64 {excess}, 0")):
        code.do(f"store {value}, ptr {pointer}, align 1")
