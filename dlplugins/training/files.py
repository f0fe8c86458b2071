"""A checkpoint's bytes: safetensors, with a JSON record and a checksum in its metadata."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dlplugins.core.errors import CheckpointError
from dlplugins.core.paths import local_path
from dlplugins.graph.arrays import Array
from dlplugins.training.dataset import digest
from dlplugins.training.deferred import LazyTensor, Tensor
from dlplugins.training.migrations import migrate
from dlplugins.training.packed import kept_packed, with_scales_apart, with_scales_joined
from dlplugins.training.records import Record, Tensors
from dlplugins.training.replacing import PathLike
from dlplugins.training.shards import is_index, read_shards
from dlplugins.training.tensor_files import Metadata, read_tensors, write_tensors

FORMAT = 2
LAYOUTS = (
    "PyTorch's `Linear.weight` is the transpose of `Dense.weight`, and a square one looks the same "
    'either way. Pass `layout="torch"`, which renames and transposes what PyTorch wrote, or '
    '`layout="dlplugins"`, which takes tensors as they are.'
)


def _start_of_checksum(record: str, names: Iterable[str]) -> int:
    """The tensors follow, in the order of their names."""
    return zlib.crc32(json.dumps([record, sorted(names)]).encode())


def write_to(file: BinaryIO, tensors: Mapping[str, Tensor], record: Mapping[str, object]) -> None:
    text, tensors = json.dumps(record), with_scales_apart(tensors)
    checksum = _start_of_checksum(text, tensors)

    def note(array: Array) -> None:
        nonlocal checksum
        checksum = digest([array], checksum)

    def metadata() -> Metadata:
        return {"dlplugins_format": str(FORMAT), "record": text, "checksum": f"{checksum:08x}"}

    write_tensors(file, tensors, metadata, note)


@contextmanager
def opened(given: PathLike, takes_foreign: bool = False) -> Iterator[tuple[Tensors, Record]]:
    """The tensors and the record, as the current format has them. A foreign file has no record.

    The whole file has been checked by then. Its tensors can be read until the block ends.
    """
    path = local_path(given)

    def check(metadata: Metadata) -> None:
        if "dlplugins_format" in metadata or not takes_foreign:
            _require_known_format(path, metadata.get("dlplugins_format"))

    if is_index(path):
        with read_shards(path) as stored:
            check({})
            yield dict(stored), {}
        return
    with read_tensors(path, check) as (stored, metadata):
        if "dlplugins_format" not in metadata:
            yield dict(stored), {}
            return
        tensors = with_scales_joined(_verified(path, stored, metadata))
        record = json.loads(metadata["record"]) | {"format": int(metadata["dlplugins_format"])}
        migrate(tensors, record)
        yield tensors, record


def _verified(path: Path, stored: dict[str, LazyTensor], metadata: Metadata) -> Tensors:
    """Each is checked again whenever it is read, in case the file is overwritten meanwhile."""
    checksum = _start_of_checksum(metadata.get("record", ""), stored)

    def read_again(tensor: Tensor, before: int, after: int) -> Array:
        if digest([array := np.asarray(tensor)], before) != after:
            raise CheckpointError(f"{path} changed while it was being read. Nothing was loaded.")
        return array

    def verified(tensor: Tensor) -> Tensor:
        nonlocal checksum
        before, checksum = checksum, digest([np.asarray(tensor)], checksum)
        read = partial(read_again, tensor, before, checksum)
        return LazyTensor(tensor.shape, tensor.dtype, read, is_fresh=True)

    tensors = {name: kept_packed(verified, tensor) for name, tensor in stored.items()}
    if metadata.get("checksum") != f"{checksum:08x}":
        raise CheckpointError(f"{path} is damaged: its contents do not match their checksum.")
    return tensors


def _require_known_format(path: object, version: str | None) -> None:
    if version is None:
        raise CheckpointError(
            f"{path} is a foreign safetensors file, which dlplugins did not write, so `load` needs "
            f"to be told its `layout`. {LAYOUTS}"
        )
    if not version.isdecimal() or int(version) < 1:
        raise CheckpointError(f"{path} is damaged: its format is {version!r}.")
    if int(version) > FORMAT:
        raise CheckpointError(
            f"{path} has format {version}, newer than this release's {FORMAT}. Upgrade dlplugins."
        )
