"""Makes small programs take the paths that are meant for large ones, and tells which they took."""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

from dlplugins.backends.cpu import packing, products
from dlplugins.backends.cpu import plan as planning
from dlplugins.backends.cpu.substitutes import SUBSTITUTES
from dlplugins.backends.cpu.target import host
from dlplugins.compiler import chunking, in_place, rearranging, row_blocks
from dlplugins.compiler.dependences import total_work
from dlplugins.compiler.lowering import program as lowering
from dlplugins.compiler.lowering import rules
from dlplugins.core.caches import RecentlyUsed
from dlplugins.graph.program import flatten
from dlplugins.ops import attention, convolution, tiled_attention, winograd
from dlplugins.runtime import native_call, steady

TILED = [tiled_attention.forward, tiled_attention.backward]
WITH_CHOICES = [*TILED, winograd.correlate, winograd.correlate_kernel]
WITH_CHOICES += [convolution.correlate_transposed]


def forget_bodies():
    for composite in WITH_CHOICES:
        composite.body.cache_clear()


@contextmanager
def patched(*patches):
    """No body and no executable passes into the block, or out of it."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(native_call, "executables", RecentlyUsed(128)))
        stack.callback(forget_bodies)
        forget_bodies()
        for patch in patches:
            stack.enter_context(patch)
        yield


def on_avx2(features=""):
    """Its vectors and registers anywhere, and its very instructions where they can run."""
    target = host()._replace(vector_bytes=32, registers=16)
    if "+avx2" in target.features:
        target = target._replace(cpu="haswell", features=features)
    return patched(mock.patch.object(planning, "host", lambda: target))


def attention_in_tiles(tile=64):
    return patched(
        mock.patch.multiple(attention, _MOST_STORED_SCORES=0, _THINNEST=0),
        *(mock.patch.dict(each._function.__kwdefaults__, tile=tile) for each in TILED),
    )


def attention_whole():
    return patched(mock.patch.object(attention, "_MOST_STORED_SCORES", 2**62))


def winograd_if(repays, tiles=56):
    return patched(
        mock.patch.object(winograd._Blocking, "repays", lambda *_: repays),
        mock.patch.object(winograd, "_TILES_IN_BLOCK", tiles),
    )


def products_in_chunks(nbytes):
    return patched(mock.patch.multiple(chunking, _LARGEST_WHOLE_BYTES=nbytes, _CHUNK_BYTES=nbytes))


def products_by_rows():
    return patched(mock.patch.multiple(packing, LAST_LEVEL_BYTES=0, _BLOCK_BYTES=512))


def cells_in_place(are_all=True):
    limits = {"_MOST_SPARE_BYTES": 0 if are_all else math.inf, "_SPARE_BYTES_WHEN_OVER": 0}
    return patched(mock.patch.multiple(in_place, **limits))


def weights_prepared():
    return patched(mock.patch.object(steady, "_FEWEST_BYTES", 0))


def large_layouts():
    """A patch for each choice of what to store, and in which order."""
    return [
        mock.patch.object(lowering, "_RECOMPUTED_FROM", 0),
        mock.patch.object(rearranging, "_STORED_ONCE_FROM", 0),
        mock.patch.object(rules, "_LAYOUT_KEPT_FROM", 0),
        mock.patch.object(row_blocks, "_LEAST_JOINED_WORK", 0),
    ]


@contextmanager
def paths_taken():
    """A set, which gains the name of each path as the compiler takes it."""
    taken = set()

    def noting(function, name, counts=lambda *_: True):
        def call(*arguments, **keywords):
            if counts(*arguments):
                taken.add(name)
            return function(*arguments, **keywords)

        return call

    def spy(owner, attribute, *how):
        return mock.patch.object(owner, attribute, noting(getattr(owner, attribute), *how))

    attending = (attention.attend, attention.attend_backward)
    with patched(
        mock.patch.dict(SUBSTITUTES, {op: noting(SUBSTITUTES[op], op.name) for op in attending}),
        spy(winograd._Blocking, "by_tiles", "winograd by tiles"),
        spy(winograd._Blocking, "by_outputs", "winograd by outputs"),
        spy(winograd, "_kernel", "winograd of the kernel"),
        spy(convolution, "_phases_apart", "phases apart"),
        spy(convolution, "_phases_as_channels", "phases as channels"),
        spy(products, "with_last", "lanewise", lambda *axes: axes[-1] is None),
        spy(packing.Blocking, "_by_rows", "tall"),
        spy(chunking, "_loop", "chunks"),
        spy(rearranging, "_as_one_scan", "one scan"),
        spy(in_place, "_update", "in place", bool),
        spy(planning.Plan, "_with_preparation", "prepared"),
    ):
        yield taken


def plan_of(layers):
    return planning.Plan(flatten(layers).program)


def work_in(program, **options):
    """In multiply-adds. Unlike `Plan.work`, it leaves out the copies that are coalesced away."""
    with mock.patch.object(planning, "merge_rows", wraps=planning.merge_rows) as merge:
        planning.Plan(program, **options)
    return total_work(merge.call_args.args[0])


def calls_of(hp):
    """The native code that a context has, whether its sizes are fixed or vary."""
    cache = hp.executor.cache
    shared = [each.made for family in cache.families.values() for each in family.variants.all]
    return [call for job in cache.jobs.values() for call in job._calls] + shared
