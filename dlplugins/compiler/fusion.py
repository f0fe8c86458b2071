"""Attaches elementwise stages to the stage that produces their input, as further stores.

This is what puts a bias and an activation, or a whole optimizer, on a product's tile.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from toolz import unique

from dlplugins.compiler.loop_ir import (
    STATUS,
    Access,
    Buffer,
    Loop,
    MemorySpace,
    Stage,
    Statement,
    Write,
    walk,
)
from dlplugins.graph.sizes import divides, hint

_MOST_STORES = 48


def fuse(statements: Sequence[Statement], joins_scalars: bool = True) -> list[Statement]:
    """With `joins_scalars`, a stage may wait for work that it does not need, to spare a call."""
    fused = _fuse_block(statements, joins_scalars)
    readers: Counter[Buffer] = Counter()
    for statement in walk(fused):
        is_stage = isinstance(statement, Stage)
        readers.update({x.buffer for x in _loads(statement)} if is_stage else statement.buffers())
    return [_localised(statement, readers) for statement in fused]


def _loads(statement: Statement) -> list[Access]:
    return statement.loads if isinstance(statement, Stage) else []


def _written(statement: Statement) -> set[Buffer]:
    if isinstance(statement, Loop):
        return set(statement.buffers()).union(*map(_written, statement.body))
    return set(statement.written())


def _fuse_block(statements: Sequence[Statement], joins_scalars: bool) -> list[Statement]:
    # Scalars that need only the inputs go first, so that they never hold a consumer back.
    empty = Stage((), ())
    fused: list[Statement] = [empty]
    last_writer: dict[Buffer, int] = {}
    last_reader: dict[Access, int] = {}
    for statement in statements if joins_scalars else _early_scalars_first(statements):
        position = None
        if isinstance(statement, Loop):
            statement = statement.with_body(_fuse_block(statement.body, joins_scalars))
        elif isinstance(statement, Stage) and statement.body is None and not statement.scatters:
            needed = {load.buffer for load in statement.loads} | _written(statement)
            needed = {buffer for buffer in needed if buffer.space is not MemorySpace.STATUS}
            latest = max((last_writer.get(buffer, 0) for buffer in needed), default=0)
            writers = {last_writer[buffer] for buffer in needed if buffer in last_writer}
            stays_apart = not joins_scalars and statement.outputs == 1 and len(writers) != 1
            if not stays_apart and (merged := _attached(fused[latest], statement)):
                fused[latest], position = merged, latest
            elif check := _checked_by_reader(fused, latest, statement, last_reader):
                position, fused[position] = check
        if position is None:
            position = len(fused)
            fused.append(statement)
        last_reader.update(dict.fromkeys(_loads(statement), position))
        last_writer.update(dict.fromkeys(_written(statement), position))
    return fused[1:] if fused[0] is empty else fused


def _early_scalars_first(statements: Sequence[Statement]) -> list[Statement]:
    early, rest, written = [], [], set[Buffer]()
    for statement in statements:
        stage = statement if isinstance(statement, Stage) else None
        is_scalar = stage and math.prod(stage.extents) == 1 and not stage.scatters
        if is_scalar and written.isdisjoint(statement.buffers()):
            early.append(statement)
        else:
            rest.append(statement)
            written |= _written(statement) - {STATUS}
    return early + rest


def _checked_by_reader(
    fused: list[Statement], latest: int, check: Stage, readers: dict[Access, int]
) -> tuple[int, Stage] | None:
    """Adds a check to a later stage that reads the same values, so that they are fetched once."""
    if any(store.mode is not Write.FLAG for store in check.stores) or not check.loads:
        return None
    position = readers.get(check.loads[0], 0)
    other = fused[position]
    if position <= latest or not isinstance(other, Stage) or other.body or other.scatters:
        return None
    fits = other.extents == check.extents and check.loads[0] in other.loads
    return (position, other.with_stores(other.stores + check.stores)) if fits else None


def _attached(producer: Statement, consumer: Stage) -> Stage | None:
    if not isinstance(producer, Stage) or producer.outputs != consumer.outputs:
        return None
    if len(producer.stores) >= _MOST_STORES and producer.extents:
        return None
    written = {to.buffer: to for to, _, mode in producer.stores if mode is not Write.FLAG}
    if producer.scatters or _written(consumer) & set(written):
        return None
    link = next((load for load in consumer.loads if load.buffer in written), None)
    if consumer.outputs == 1:
        consumer = consumer.permuted([None] * len(producer.extents))
    elif link and (pair := _aligned(producer, written[link.buffer], consumer, link)):
        producer, consumer = pair
    else:
        return None
    targets = {store.target for store in producer.stores}
    if any(load.buffer in written and load not in targets for load in consumer.loads):
        return None
    return producer.with_stores(producer.stores + consumer.stores)


def _aligned(
    producer: Stage, store: Access, consumer: Stage, load: Access
) -> tuple[Stage, Stage] | None:
    """Both stages over the same axes, if `load` visits each element of `store` exactly once."""
    ours, theirs = _dense_axes(producer, store), _dense_axes(consumer, load)
    if ours is None or theirs is None or load.indices or load.offset != store.offset:
        return None
    strides = sorted(unique([*ours, *theirs, producer.outputs]), key=hint)
    if not all(itertools.starmap(divides, itertools.pairwise(strides))):
        return None
    producer, our_strides = _refined(producer, store, strides)
    consumer, their_strides = _refined(consumer, load, strides)
    order = [their_strides.index(stride) if stride else None for stride in our_strides]
    return producer, consumer.permuted(order)


def _dense_axes(stage: Stage, access: Access) -> list[int] | None:
    """The access's strides, smallest first, if they leave no gap and no overlap."""
    pairs = zip(access.strides, stage.extents[: stage.rank], strict=False)
    axes = sorted((pair for pair in pairs if pair[1] != 1), key=lambda pair: hint(pair[0]))
    expected = 1
    for stride, extent in axes:
        if stride != expected:
            return None
        expected *= extent
    return [stride for stride, _ in axes]


def _refined(stage: Stage, access: Access, boundaries: list[int]) -> tuple[Stage, list[int]]:
    """Splits axes until each spans just one gap between `boundaries`. Gives the new strides too."""
    strides = [s if n != 1 else 0 for s, n in zip(access.strides, stage.extents, strict=True)]
    for at, boundary in enumerate(boundaries):
        for axis, stride in enumerate(strides):
            if stride in boundaries[:at] and stride * stage.extents[axis] in boundaries[at + 1 :]:
                size = boundary // stride
                stage = stage.split(axis, stage.extents[axis] // size, size)
                strides.insert(axis, boundary)
                break
    return stage, strides


def _localised(statement: Statement, readers: Counter[Buffer]) -> Statement:
    """Keeps out of memory whatever no other stage reads."""
    if isinstance(statement, Loop):
        return statement.with_body([_localised(each, readers) for each in statement.body])
    if not isinstance(statement, Stage):
        return statement
    own, stores = {load.buffer for load in statement.loads}, []
    for store in statement.stores:
        buffer = store.target.buffer
        is_temporary = buffer.space is MemorySpace.ARENA and store.mode is Write.SET
        is_local = is_temporary and readers[buffer] == (buffer in own)
        stores.append(store._replace(mode=Write.LOCAL) if is_local else store)
    return statement.with_stores(stores)
