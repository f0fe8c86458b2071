"""A checkpoint's bytes: safetensors, with a JSON record and a checksum in its metadata.

The safetensors library would hold the whole file in memory, or map it, so this streams it instead.
"""

import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from io import RawIOBase
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dlplugins.core.errors import CheckpointError
from dlplugins.core.paths import local_path
from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import DType, Shape
from dlplugins.training.dataset import digest
from dlplugins.training.deferred import Deferred, Tensor, bytes_of, read_at
from dlplugins.training.migrations import migrate
from dlplugins.training.records import Record, Tensors
from dlplugins.training.replacing import PathLike

FORMAT = 2
TRANSPOSING_BY_HAND = (
    "PyTorch's `Linear.weight` is the transpose of `Dense.weight`, and a square one looks the same "
    'either way. Transpose each by hand, as in `tensors["weight"] = tensors["weight"].T`, and then '
    'pass `layout="dlplugins"`, which takes tensors as they are.'
)
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000
_METADATA = "__metadata__"
_DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * n}": np.dtype(f"<{kind}{n}") for kind in "iu" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": np.dtype(f"<f{n}") for n in (2, 4, 8)},
}
_CODES = {dtype.name: code for code, dtype in _DTYPES.items()}


def _start_of_checksum(record: str, names: Iterable[str]) -> int:
    """The tensors follow, in the order of their names."""
    return zlib.crc32(json.dumps([record, sorted(names)]).encode())


def write_to(file: BinaryIO, tensors: Mapping[str, Tensor], record: Mapping[str, object]) -> None:
    """Reads each tensor once. The header comes last, when its checksum is known."""
    entries, text = _entries(tensors), json.dumps(record)

    def header(checksum: int) -> bytes:
        own = {"dlplugins_format": str(FORMAT), "record": text, "checksum": f"{checksum:08x}"}
        content = json.dumps({_METADATA: own, **entries}, separators=(",", ":")).encode()
        content += b" " * (-len(content) % _LENGTH_BYTES)
        return len(content).to_bytes(_LENGTH_BYTES, "little") + content

    start, checksum = len(header(0)), _start_of_checksum(text, tensors)
    if start > _LONGEST_HEADER:
        raise CheckpointError(
            "The model keeps more text and Python numbers than a checkpoint's header can hold. "
            "Keep them in arrays."
        )
    for name in sorted(tensors):
        array = np.asarray(tensors[name], _DTYPES[entries[name]["dtype"]])
        file.seek(start + entries[name]["data_offsets"][0])
        file.write(bytes_of(array))
        checksum = digest([array], checksum)
        del array
    file.seek(0)
    file.write(header(checksum))


def _entries(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The widest dtypes come first, so that every tensor is aligned."""
    entries, end = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda x: (-x[1].dtype.itemsize, x[0])):
        if (code := _CODES.get(tensor.dtype.name)) is None:
            raise CheckpointError(f"A checkpoint cannot hold `{name}`, of dtype {tensor.dtype}.")
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [start, end]}
    return entries


@contextmanager
def opened(given: PathLike, takes_foreign: bool = False) -> Iterator[tuple[Tensors, Record]]:
    """The tensors and the record, as the current format has them. A foreign file has no record.

    The whole file has been checked by then. Its tensors can be read until the block ends.
    """
    path = local_path(given)
    with path.open("rb", buffering=0) as file:
        try:
            metadata, stored = _read_header(path, file, takes_foreign)
        except CheckpointError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise CheckpointError(f"{path} is damaged: its header cannot be read.") from None
        if "dlplugins_format" not in metadata:
            yield dict(stored), {}
            return
        tensors = _verified(path, stored, metadata)
        record = json.loads(metadata["record"]) | {"format": int(metadata["dlplugins_format"])}
        migrate(tensors, record)
        yield tensors, record


def _read_header(
    path: Path, file: RawIOBase, takes_foreign: bool
) -> tuple[dict[str, str], dict[str, Deferred]]:
    size, read = os.fstat(file.fileno()).st_size, partial(_read, path, file)
    first = read(0, (min(size, _LENGTH_BYTES + 1),), _DTYPES["U8"]).tobytes()
    if first[_LENGTH_BYTES:] not in (b"{", b""):
        raise CheckpointError(f"{path} is a foreign file: it is not in safetensors format.")
    length = int.from_bytes(first[:_LENGTH_BYTES], "little")
    if length > min(size - _LENGTH_BYTES, _LONGEST_HEADER):
        raise _cut_short(path)
    entries = json.loads(read(_LENGTH_BYTES, (length,), _DTYPES["U8"]).tobytes())
    metadata = {key: str(value) for key, value in (entries.pop(_METADATA, None) or {}).items()}
    if "dlplugins_format" in metadata or not takes_foreign:
        _require_known_format(path, metadata.get("dlplugins_format"))
    tensors, start, end = {}, _LENGTH_BYTES + length, 0
    for name, entry in sorted(entries.items(), key=lambda each: each[1]["data_offsets"]):
        shape, is_brain_float = tuple(entry["shape"]), entry["dtype"] == "BF16"
        if (dtype := _DTYPES.get("U16" if is_brain_float else entry["dtype"])) is None:
            if "dlplugins_format" in metadata:
                raise ValueError
            raise CheckpointError(
                f"`{name}` has the dtype {entry['dtype']}, which NumPy lacks. "
                "Convert the file to float32."
            )
        span = [end, end + math.prod(shape) * dtype.itemsize]
        if entry["data_offsets"] != span or any(type(n) is not int or n < 0 for n in shape):
            raise ValueError
        tensor, end = Deferred(shape, dtype, partial(read, start + end, shape, dtype)), span[1]
        tensors[name] = _widened(tensor) if is_brain_float else tensor
    if start + end != size:
        raise _cut_short(path)
    return metadata, dict(sorted(tensors.items()))


def _cut_short(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is truncated or damaged: it is not as long as its header says.")


def _read(path: Path, file: RawIOBase, start: int, shape: Shape, dtype: DType) -> Array:
    try:
        return read_at(file, start, shape, dtype)
    except EOFError:
        raise _cut_short(path) from None


def _widened(halves: Deferred) -> Deferred:
    """A bfloat16 is the upper half of a float32."""

    def read() -> Array:
        whole = np.array(halves, np.uint32)
        return np.left_shift(whole, 16, out=whole).view(np.float32)

    return Deferred(halves.shape, np.dtype(np.float32), read)


def _verified(path: Path, stored: dict[str, Deferred], metadata: dict[str, str]) -> Tensors:
    """Each is checked again whenever it is read, in case the file is overwritten meanwhile."""

    def read_again(tensor: Deferred, before: int, after: int) -> Array:
        if digest([array := np.asarray(tensor)], before) != after:
            raise CheckpointError(f"{path} changed while it was being read. Nothing was loaded.")
        return array

    tensors: Tensors = {}
    checksum = _start_of_checksum(metadata.get("record", ""), stored)
    for name, tensor in stored.items():
        before, checksum = checksum, digest([np.asarray(tensor)], checksum)
        tensors[name] = replace(tensor, read=partial(read_again, tensor, before, checksum))
    if metadata.get("checksum") != f"{checksum:08x}":
        raise CheckpointError(f"{path} is damaged: its contents do not match their checksum.")
    return tensors


def _require_known_format(path: object, version: str | None) -> None:
    if version is None:
        raise CheckpointError(
            f"{path} is a foreign safetensors file, which dlplugins did not write, so `load` needs "
            f"to be told its `layout`. {TRANSPOSING_BY_HAND}"
        )
    if not version.isdecimal() or int(version) < 1:
        raise CheckpointError(f"{path} is damaged: its format is {version!r}.")
    if int(version) > FORMAT:
        raise CheckpointError(
            f"{path} has format {version}, newer than this release's {FORMAT}. Upgrade dlplugins."
        )
