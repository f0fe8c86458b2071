"""The safetensors format, one tensor at a time.

The safetensors library would hold the whole file in memory, or map it.
"""

import json
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from io import RawIOBase
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dlplugins.core.errors import CheckpointError
from dlplugins.graph.arrays import Array
from dlplugins.graph.spec import DType, Shape
from dlplugins.graph.storage import from_bfloat16_bits
from dlplugins.training.deferred import LazyTensor, Tensor, bytes_of, read_at
from dlplugins.training.packed import PackedTensor, as_stored, bfloat16_tensor

Metadata = dict[str, str]

METADATA = "__metadata__"
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000
_DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * n}": np.dtype(f"<{kind}{n}") for kind in "iu" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": np.dtype(f"<f{n}") for n in (2, 4, 8)},
    "C64": np.dtype("<c8"),
}
_CODES = {dtype.name: code for code, dtype in _DTYPES.items()}
_PAIRED = "dlplugins_complex128"
"""The format lacks that dtype. This entry of the metadata names the float64 pairs that stand for it."""
_LOOKALIKES = {
    b"PK\x03\x04": " If `torch.save` wrote it, pass what `torch.load` gives, and not the path.",
    b"version h": " It is a Git LFS pointer: fetch the file itself with `git lfs pull`.",
}


def write_tensors(
    file: BinaryIO,
    tensors: Mapping[str, Tensor],
    metadata: Callable[[], Metadata],
    note: Callable[[Array], object] = id,
) -> None:
    """Reads each tensor once, in the order of their names, and shows it to `note`.

    The header comes last, so `metadata` may change meanwhile, so long as its length does not.
    """
    entries = _entries(tensors)
    paired = sorted(name for name, tensor in tensors.items() if tensor.dtype.name == "complex128")
    marks = {_PAIRED: json.dumps(paired)} if paired else {}

    def header() -> bytes:
        own = {METADATA: found} if (found := metadata() | marks) else {}
        content = json.dumps(own | entries, separators=(",", ":")).encode()
        content += b" " * (-len(content) % _LENGTH_BYTES)
        return len(content).to_bytes(_LENGTH_BYTES, "little") + content

    if (start := len(header())) > _LONGEST_HEADER:
        raise CheckpointError(
            "There is more text, and more Python numbers, than a file's header can hold. "
            "Keep them in arrays."
        )
    for name in sorted(tensors):
        tensor = _in_file(tensors[name])
        array = np.asarray(tensor).astype(tensor.dtype.newbyteorder("<"), copy=False)
        file.seek(start + entries[name]["data_offsets"][0])
        file.write(bytes_of(array))
        note(array)
        del array
    file.seek(0)
    file.write(header())


def _is_bfloat16(tensor: Tensor) -> bool:
    return isinstance(tensor, PackedTensor) and tensor.is_bfloat16


def _in_file(tensor: Tensor) -> Tensor:
    return as_stored(tensor) if _is_bfloat16(tensor) else tensor


def _entries(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The widest dtypes come first, so that every tensor is aligned."""
    entries, end = {}, 0
    widths = {name: 2 if _is_bfloat16(x) else x.dtype.itemsize for name, x in tensors.items()}
    for name, tensor in sorted(tensors.items(), key=lambda x: (-widths[x[0]], x[0])):
        is_paired = tensor.dtype.name == "complex128"
        code = "BF16" if _is_bfloat16(tensor) else _CODES.get(tensor.dtype.name)
        if (code := "F64" if is_paired else code) is None:
            raise CheckpointError(f"A checkpoint cannot hold `{name}`, of dtype {tensor.dtype}.")
        start, end = end, end + _in_file(tensor).nbytes
        shape = (*tensor.shape, 2) if is_paired else tensor.shape
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    return entries


@contextmanager
def read_tensors(
    path: Path, check: Callable[[Metadata], object] = id
) -> Iterator[tuple[dict[str, LazyTensor], Metadata]]:
    """The tensors can be read until the block ends. `check` may refuse the metadata first."""
    with path.open("rb", buffering=0) as file:
        try:
            found = _read_header(_Reader(path, file), check)
        except CheckpointError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise CheckpointError(f"{path} is damaged: its header cannot be read.") from None
        yield found


class _Reader:
    def __init__(self, path: Path, file: RawIOBase) -> None:
        self.path, self.size = path, os.fstat(file.fileno()).st_size
        self._file, self._lock = file, threading.Lock()  # Threads share the file's position.

    def array(self, start: int, shape: Shape, dtype: DType) -> Array:
        with self._lock:
            if self._file.closed:
                raise CheckpointError(
                    f"{self.path} is closed. Read its tensors within the `with` block."
                )
            try:
                return read_at(self._file, start, shape, dtype)
            except EOFError:
                raise self.cut_short() from None

    def tensor(self, start: int, shape: Shape, dtype: DType, is_bfloat16: bool) -> LazyTensor:
        def read_rows(rows: slice) -> Array:
            skipped = rows.start * math.prod(shape[1:]) * dtype.itemsize
            strip = self.array(start + skipped, (rows.stop - rows.start, *shape[1:]), dtype)
            return from_bfloat16_bits(strip) if is_bfloat16 else strip

        read = partial(self.array, start, shape, dtype)
        found = LazyTensor(shape, dtype, read, is_fresh=True)
        found = bfloat16_tensor(shape, read) if is_bfloat16 else found
        found.read_rows = read_rows if found.dtype.kind == "f" else None
        return found

    def text(self, start: int, length: int) -> bytes:
        return self.array(start, (length,), _DTYPES["U8"]).tobytes()

    def cut_short(self) -> CheckpointError:
        return CheckpointError(
            f"{self.path} is truncated or damaged: it is not as long as its header says."
        )


def _read_header(
    reader: _Reader, check: Callable[[Metadata], object]
) -> tuple[dict[str, LazyTensor], Metadata]:
    first = reader.text(0, min(reader.size, _LENGTH_BYTES + 1))
    if first[_LENGTH_BYTES:] not in (b"{", b""):
        hint = "".join(hint for start, hint in _LOOKALIKES.items() if first.startswith(start))
        raise CheckpointError(
            f"{reader.path} is a foreign file: it is not in safetensors format.{hint}"
        )
    length = int.from_bytes(first[:_LENGTH_BYTES], "little")
    if length > min(reader.size - _LENGTH_BYTES, _LONGEST_HEADER):
        raise reader.cut_short()
    entries = json.loads(reader.text(_LENGTH_BYTES, length))
    metadata = {key: str(value) for key, value in (entries.pop(METADATA, None) or {}).items()}
    paired = set(json.loads(metadata.pop(_PAIRED, "[]")))
    check(metadata)
    tensors, start, end = {}, _LENGTH_BYTES + length, 0
    for name, entry in sorted(entries.items(), key=lambda each: each[1]["data_offsets"]):
        shape, is_brain_float = tuple(entry["shape"]), entry["dtype"] == "BF16"
        if (dtype := _DTYPES.get("U16" if is_brain_float else entry["dtype"])) is None:
            if "dlplugins_format" in metadata:  # We write no such dtype.
                raise ValueError
            raise CheckpointError(
                f"`{name}` has the dtype {entry['dtype']}, which NumPy lacks. "
                "Convert the file to float32."
            )
        if name in paired and (entry["dtype"], shape[-1:]) == ("F64", (2,)):
            shape, dtype = shape[:-1], np.dtype("<c16")
        span = [end, end + math.prod(shape) * dtype.itemsize]
        if entry["data_offsets"] != span or any(type(n) is not int or n < 0 for n in shape):
            raise ValueError
        tensors[name], end = reader.tensor(start + end, shape, dtype, is_brain_float), span[1]
    if start + end != reader.size:
        raise reader.cut_short()
    return dict(sorted(tensors.items())), metadata
