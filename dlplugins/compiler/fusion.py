"""Attaches elementwise stages to the stage that produces their input, as further stores.

This is what puts a bias and an activation, or a whole optimizer, on a product's tile.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dlplugins.compiler.loop_ir import (
    STATUS,
    Access,
    Buffer,
    Callback,
    Loop,
    MemorySpace,
    Stage,
    Write,
    all_steps,
)

_MOST_STORES = 48


def fuse(steps: Sequence[Any], joins_scalars: bool = True) -> list[Any]:
    """If it `joins_scalars`, a stage may wait for work that it does not need, to spare a call."""
    fused = _fuse_block(steps, joins_scalars)
    readers: Counter[Buffer] = Counter()
    for step in all_steps(fused):
        readers.update(
            {load.buffer for load in step.loads} if isinstance(step, Stage) else step.buffers()
        )
    return _localised(fused, readers)


def _written(step: Any) -> set[Buffer]:
    if isinstance(step, Loop):
        return set(step.buffers()).union(*map(_written, step.body))
    return set(step.written())


def _fuse_block(steps: Sequence[Any], joins_scalars: bool) -> list[Any]:
    # Scalars that need only the inputs go first, so that they never hold a consumer back.
    fused: list[Any] = [Stage((), ())]
    last_writer: dict[Buffer, int] = {}
    last_reader: dict[Access, int] = {}
    for step in steps if joins_scalars else _early_scalars_first(steps):
        position = None
        if isinstance(step, Loop):
            step = replace(step, body=_fuse_block(step.body, joins_scalars))
        elif isinstance(step, Stage) and step.body is None and not step.scatters:
            needed = {load.buffer for load in step.loads} | _written(step)
            needed = {buffer for buffer in needed if buffer.home is not MemorySpace.STATUS}
            latest = max((last_writer.get(buffer, 0) for buffer in needed), default=0)
            writers = {last_writer[buffer] for buffer in needed if buffer in last_writer}
            stays_apart = not joins_scalars and step.outputs == 1 and len(writers) != 1
            if not stays_apart and (merged := _attached(fused[latest], step)):
                fused[latest], position = merged, latest
            elif (beside := _reader_of_same(fused, latest, step, last_reader)) is not None:
                fused[beside], position = (
                    fused[beside].with_stores(fused[beside].stores + step.stores),
                    beside,
                )
        if position is None:
            position = len(fused)
            fused.append(step)
        last_reader.update(dict.fromkeys(step.loads if isinstance(step, Stage) else (), position))
        last_writer.update(dict.fromkeys(_written(step), position))
    return fused if fused[0].stores else fused[1:]


def _early_scalars_first(steps: Sequence[Any]) -> list[Any]:
    early, rest, written = [], [], set[Buffer]()
    for step in steps:
        is_scalar = isinstance(step, Stage) and math.prod(step.extents) == 1 and not step.scatters
        if is_scalar and written.isdisjoint(step.buffers()):
            early.append(step)
        else:
            rest.append(step)
            written |= _written(step) - {STATUS}
    return early + rest


def _reader_of_same(
    fused: list[Any], latest: int, check: Stage, readers: dict[Access, int]
) -> int | None:
    """For a check, a later stage that walks the same values, so that they are fetched once."""
    if any(store.mode is not Write.FLAG for store in check.stores) or not check.loads:
        return None
    position = readers.get(check.loads[0], 0)
    other = fused[position]
    fits = (
        position > latest and other.extents == check.extents and not (other.body or other.scatters)
    )
    return position if fits and check.loads[0] in other.loads else None


def _attached(producer: object, consumer: Stage) -> Stage | None:
    if not isinstance(producer, Stage) or producer.outputs != consumer.outputs:
        return None
    if len(producer.stores) >= _MOST_STORES and producer.extents:
        return None
    written = {
        store.target.buffer: store for store in producer.stores if store.mode is not Write.FLAG
    }
    if producer.scatters or _written(consumer) & set(written):
        return None
    link = next((load for load in consumer.loads if load.buffer in written), None)
    if consumer.outputs == 1:
        aligned = producer, consumer.permuted([None] * len(producer.extents))
    elif link is None or not (
        pair := _aligned(producer, written[link.buffer].target, consumer, link)
    ):
        return None
    else:
        aligned = pair
    producer, consumer = aligned
    targets = {store.target for store in producer.stores}
    if any(load.buffer in written and load not in targets for load in consumer.loads):
        return None
    return producer.with_stores(producer.stores + consumer.stores)


def _aligned(
    producer: Stage, store: Access, consumer: Stage, load: Access
) -> tuple[Stage, Stage] | None:
    """Both stages over the same axes, if `load` visits each element of `store` exactly once."""
    ours, theirs = _dense_axes(producer, store), _dense_axes(consumer, load)
    if ours is None or theirs is None or load.via or load.offset != store.offset:
        return None
    strides = sorted({*ours, *theirs, producer.outputs})
    if any(outer % inner for inner, outer in itertools.pairwise(strides)):
        return None
    producer, our_strides = _refined(producer, store, strides)
    consumer, their_strides = _refined(consumer, load, strides)
    order = [their_strides.index(stride) if stride else None for stride in our_strides]
    return producer, consumer.permuted(order)


def _dense_axes(stage: Stage, access: Access) -> list[int] | None:
    """The access's strides, smallest first, if they leave no gap and no overlap."""
    axes = sorted(
        (access.strides[axis], extent)
        for axis, extent in enumerate(stage.extents[: stage.rank])
        if extent > 1
    )
    expected = 1
    for stride, extent in axes:
        if stride != expected:
            return None
        expected *= extent
    return [stride for stride, _ in axes]


def _refined(stage: Stage, access: Access, boundaries: list[int]) -> tuple[Stage, list[int]]:
    """Splits axes until each spans just one gap between `boundaries`. Gives the new strides too."""
    strides = [s if n > 1 else 0 for s, n in zip(access.strides, stage.extents, strict=True)]
    for boundary in boundaries:
        for axis, stride in enumerate(strides):
            if stride < boundary < stride * stage.extents[axis]:
                size = boundary // stride
                stage = stage.split(axis, stage.extents[axis] // size, size)
                strides.insert(axis, boundary)
                break
    return stage, strides


def _localised(steps: Sequence[Any], readers: Counter[Buffer]) -> list[Any]:
    """Keeps out of memory whatever no other stage reads."""
    result: list[Any] = []
    for step in steps:
        if isinstance(step, Loop):
            result.append(replace(step, body=_localised(step.body, readers)))
            continue
        if isinstance(step, Callback):
            result.append(step)
            continue
        own = {load.buffer for load in step.loads}
        stores = []
        for store in step.stores:
            buffer = store.target.buffer
            private = buffer.home is MemorySpace.ARENA
            is_local = private and store.mode is Write.SET and readers[buffer] == (buffer in own)
            stores.append(store._replace(mode=Write.LOCAL) if is_local else store)
        result.append(step.with_stores(stores))
    return result
