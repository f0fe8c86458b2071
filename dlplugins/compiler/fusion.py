"""Attaches elementwise stages to the stage that produces their input, as further stores.

This is what puts a bias and an activation, or a whole optimizer, on a product's tile.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from toolz import partition_all, unique

from dlplugins.compiler.lazy import footprint
from dlplugins.compiler.loop_ir import (
    STATUS,
    Access,
    Buffer,
    Loop,
    MemorySpace,
    Stage,
    Statement,
    Store,
    Write,
    walk,
)
from dlplugins.graph.sizes import divides, hint

_MOST_STORES = 48
_SHARED_READ_FROM = 65536
"""In elements. Fewer are still in cache when the second stage reads them."""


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


class _Fused:
    """A statement, and the stores that have been attached to it so far."""

    def __init__(self, statement: Statement) -> None:
        self.statement = statement
        stage = statement if isinstance(statement, Stage) else None
        self.stores = list(stage.stores) if stage else []
        self.takes_stores = stage is not None and not stage.scatters
        self.targets = {to.buffer: to for to, _, mode in self.stores if mode is not Write.FLAG}

    def stage(self) -> Stage:
        assert isinstance(self.statement, Stage)
        is_whole = len(self.stores) == len(self.statement.stores)
        return self.statement if is_whole else self.statement.with_stores(self.stores)

    def extend(self, stores: Sequence[Store]) -> None:
        self.stores += stores
        self.targets.update({to.buffer: to for to, _, mode in stores if mode is not Write.FLAG})

    def finished(self) -> list[Statement]:
        if not isinstance(self.statement, Stage):
            return [self.statement]
        stage = self.stage()
        if stage.extents or len(stage.stores) <= 4 * _MOST_STORES:
            return [stage]
        # Every weight's scalars. LLVM's time is quadratic in a function's length.
        first, *rest = partition_all(_MOST_STORES, stage.stores)
        return [stage.with_stores(first), *(Stage((), stores) for stores in rest)]


def _fuse_block(statements: Sequence[Statement], joins_scalars: bool) -> list[Statement]:
    # Scalars that need only the inputs go first, so that they never hold a consumer back.
    fused = [_Fused(Stage((), ()))]
    last_writer: dict[Buffer, int] = {}
    last_reader: dict[Access, int] = {}
    for statement in statements if joins_scalars else _early_scalars_first(statements):
        position = None
        if isinstance(statement, Loop):
            statement = statement.with_body(_fuse_block(statement.body, joins_scalars))
        elif isinstance(statement, Stage) and statement.body is None and not statement.scatters:
            needed = {load.buffer for load in statement.loads} | _written(statement)
            writers = {last_writer[x] for x in needed if x in last_writer and x is not STATUS}
            latest = max(writers, default=0)
            stays_apart = not joins_scalars and statement.outputs == 1 and len(writers) != 1
            if not stays_apart and (merged := _attached(fused[latest], statement)):
                fused[latest], position = merged, latest
            elif (position := _reader_of(fused, latest, statement, last_reader)) is not None:
                fused[position].extend(statement.stores)
        if position is None:
            position = len(fused)
            fused.append(_Fused(statement))
        last_reader.update(dict.fromkeys(_loads(statement), position))
        last_writer.update(dict.fromkeys(_written(statement), position))
    return [each for group in fused[not fused[0].stores :] for each in group.finished()]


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


def _reader_of(
    fused: list[_Fused], latest: int, stage: Stage, readers: dict[Access, int]
) -> int | None:
    """A later stage that reads the same values, so that they can be fetched once."""
    is_check = all(store.mode is Write.FLAG for store in stage.stores)
    is_large = hint(stage.outputs) >= _SHARED_READ_FROM
    whole = (
        load for load in stage.loads if is_large and footprint(load, stage.extents) == stage.outputs
    )
    for load in stage.loads[:1] if is_check else whole:
        position = readers.get(load, 0)
        group = fused[position]
        if (
            position > latest
            and group.takes_stores
            and (is_check or len(group.stores) < _MOST_STORES)
        ):
            other = group.stage()
            if other.body is None and other.extents == stage.extents and load in other.loads:
                return position
    return None


def _attached(group: _Fused, consumer: Stage) -> _Fused | None:
    producer = group.statement
    if not isinstance(producer, Stage) or producer.outputs != consumer.outputs:
        return None
    if len(group.stores) >= _MOST_STORES and producer.extents:
        return None
    if not group.takes_stores or not group.targets.keys().isdisjoint(consumer.written()):
        return None
    link = next((load for load in consumer.loads if load.buffer in group.targets), None)
    if consumer.outputs == 1:
        if producer.extents or consumer.extents:
            consumer = consumer.permuted([None] * len(producer.extents))
    elif link is None:
        return None
    elif (
        link != group.targets[link.buffer]
        or consumer.extents != producer.extents
        or not _is_dense(consumer, link)
    ):
        whole = group.stage()
        if not (pair := _aligned(whole, group.targets[link.buffer], consumer, link)):
            return None
        group, consumer = group if pair[0] is whole else _Fused(pair[0]), pair[1]
    if any(group.targets.get(load.buffer, load) != load for load in consumer.loads):
        return None
    group.extend(consumer.stores)
    return group


def _is_dense(stage: Stage, access: Access) -> bool:
    return not access.indices and _dense_axes(stage, access) is not None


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
