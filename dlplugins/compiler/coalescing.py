"""Drops a copy by making one buffer of its two, where they never hold different values that matter.

This is what changes a loop's carry, a few rows of a table, or a cell in place. It comes after
fusion, which counts on no value being overwritten.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from dlplugins.compiler.loop_ir import (
    Access,
    Barrier,
    Buffer,
    Loop,
    MemorySpace,
    Rewriter,
    Stage,
    Statement,
    Store,
    Write,
    accesses,
    walk,
)

_MOVABLE = (MemorySpace.ARENA, MemorySpace.ARGUMENT)


def coalesce(
    statements: list[Statement], results: Collection[Buffer], kept: Collection[Buffer] = ()
) -> list[Statement]:
    """`results` are the arguments that may be written, and `kept` the temporaries that may not."""

    def is_writable(buffer: Buffer) -> bool:
        return buffer in results or (buffer.space is MemorySpace.ARENA and buffer not in kept)

    copies = [x for each in walk(statements) if (x := _copied(each)) and all(map(is_writable, x))]
    if not copies:
        return statements
    liveness = _Liveness(statements, {buffer for pair in copies for buffer in pair})
    liveness.before(statements, liveness.watched.intersection(results))
    groups = {buffer: {buffer} for buffer in liveness.watched}
    for source, target in copies:
        joined = groups[source] | groups[target]
        arguments = sum(each.space is MemorySpace.ARGUMENT for each in joined)
        if arguments < 2 and all(liveness.conflicts[each].isdisjoint(joined) for each in joined):
            groups.update(dict.fromkeys(joined, joined))
    names: dict[Buffer, Buffer] = {}
    for buffer, group in groups.items():
        if buffer not in names and len(group) > 1:
            names |= dict.fromkeys(group, max(group, key=lambda x: x.space is MemorySpace.ARGUMENT))
    return list(_renamed(statements, names))


def _fills(stage: Stage, target: Access) -> bool:
    """Whether a store reaches all of its buffer."""
    return not (target.indices or stage.limits) and stage.outputs == target.buffer.size


def _inputs(stage: Stage) -> list[Buffer]:
    """The buffers that it reads, other than where it has just stored."""
    stored: set[Access] = set()
    read = accesses(stage.body) if stage.body else []
    for target, value, mode in stage.stores:
        read += [load for load in accesses(value) if load not in stored]
        read += accesses(target)[mode is not Write.ADD :]
        stored.add(target)
    return [load.buffer for load in read]


def _copied(statement: Statement) -> tuple[Buffer, Buffer] | None:
    """The source and the target, if it only copies a whole array to one that is laid out alike."""
    if not isinstance(statement, Stage) or statement.body or len(statement.stores) != 1:
        return None
    ((target, source, mode),) = statement.stores
    if mode is not Write.SET or not isinstance(source, Access) or source[1:] != target[1:]:
        return None
    is_whole = _fills(statement, target) and source.buffer.size == target.buffer.size != 1
    is_movable = source.buffer.space in _MOVABLE and target.buffer.space in _MOVABLE
    return (source.buffer, target.buffer) if is_whole and is_movable else None


class _Liveness:
    """Finds the pairs of `watched` buffers of which one is written while the other is needed."""

    def __init__(self, statements: Sequence[Statement], watched: set[Buffer]) -> None:
        self.watched = watched
        self.conflicts: dict[Buffer, set[Buffer]] = defaultdict(set)
        self._owners = {buffer: buffer for buffer in watched}
        for loop in walk(statements):
            for piece in loop.slices if isinstance(loop, Loop) else ():
                if piece.parent in self._owners:
                    self._owners[piece.buffer] = self._owners[piece.parent]

    def _among(self, buffers: Collection[Buffer]) -> set[Buffer]:
        return {self._owners[each] for each in buffers if each in self._owners}

    def before(self, statements: Sequence[Statement], live: set[Buffer]) -> set[Buffer]:
        """What is needed before the statements, from what is needed after them."""
        for statement in reversed(statements):
            if isinstance(statement, Loop):
                live = self._before_loop(statement, live)
            elif isinstance(statement, Stage):
                live = self._before_stage(statement, live)
            elif not isinstance(statement, Barrier):
                used = self._among(statement.buffers())
                for buffer in self._among(statement.written()):
                    self.conflicts[buffer] |= (live | used) - {buffer}
                live = live | used
        return live

    def _before_loop(self, loop: Loop[Statement], live: set[Buffer]) -> set[Buffer]:
        needed = self.before(loop.body, live)
        if loop.length == 1:
            return needed | live if loop.guard else needed
        return self.before(loop.body, needed | live) | live

    def _before_stage(self, stage: Stage, live: set[Buffer]) -> set[Buffer]:
        if self._owners.keys().isdisjoint(stage.buffers()):
            return live
        targets = [to for to, _, mode in stage.stores if mode in (Write.SET, Write.ADD)]
        written, read = self._among([to.buffer for to in targets]), self._among(_inputs(stage))
        is_copy = bool(written) and _copied(stage) is not None
        reduced = {load.buffer for load in accesses(stage.body)} if written and stage.body else ()
        for target in targets:
            if buffer := self._owners.get(target.buffer):
                # Another position could yet read what this one overwrites.
                elsewhere = [
                    load.buffer
                    for load in stage.loads
                    if stage.scatters
                    or target.buffer is not buffer
                    or load.buffer in reduced
                    or load[1:] != target[1:]
                    or load.buffer not in self.watched
                ]
                needed = live - read if is_copy else live
                self.conflicts[buffer] |= (needed | written | self._among(elsewhere)) - {buffer}
        filled = {x.buffer for x in stage.targets(Write.SET) if written and _fills(stage, x)}
        return (live - filled) | read


def _renamed(statements: Sequence[Statement], names: dict[Buffer, Buffer]) -> Iterator[Statement]:
    for statement in statements:
        if isinstance(statement, Loop):
            slices = [x._replace(parent=names.get(x.parent, x.parent)) for x in statement.slices]
            if body := list(_renamed(statement.body, names)):
                yield replace(statement, slices=slices, body=body)
        elif not isinstance(statement, Stage):
            yield statement.renamed(names)
        elif names.keys().isdisjoint(statement.buffers()):
            yield statement
        elif (pair := _copied(statement)) is None or len({names.get(x, x) for x in pair}) > 1:
            rewriter = Rewriter(lambda x: x._replace(buffer=names.get(x.buffer, x.buffer)))
            yield rewriter.stage(_with_old_values_first(statement, names))


def _with_old_values_first(stage: Stage, names: dict[Buffer, Buffer]) -> Stage:
    """A load of what the stage stores gives the new value, so old ones are fetched at the start."""
    targets = {names.get(to.buffer): to.buffer for to in stage.targets(Write.SET)}
    held = {
        load: load._replace(buffer=Buffer(math.prod(stage.extents), load.dtype))
        for load in stage.loads
        if load.buffer in names and targets.get(names[load.buffer], load.buffer) is not load.buffer
    }
    rewritten = Rewriter(lambda access: held.get(access, access)).stage(stage)
    fetches = [Store(local, load, Write.LOCAL) for load, local in held.items()]
    return stage.with_stores([*fetches, *rewritten.stores])
