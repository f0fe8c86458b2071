"""Tensors by name, to and from other programs, with no model involved."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np

from dlplugins.core.errors import ArgumentError, CheckpointError, DLPluginsError
from dlplugins.core.paths import local_path
from dlplugins.graph.arrays import snapshot
from dlplugins.graph.storage import is_bfloat16
from dlplugins.training.deferred import LazyTensor
from dlplugins.training.packed import bfloat16_tensor
from dlplugins.training.replacing import PathLike, replace_file_by
from dlplugins.training.shards import is_index, read_shards
from dlplugins.training.tensor_files import METADATA, read_tensors, write_tensors


@contextmanager
def open_tensors(path: PathLike) -> Iterator[dict[str, LazyTensor]]:
    """The tensors of a safetensors file, or of the shards in a `*.safetensors.index.json`.

    Each is read when NumPy converts it, until the block ends. bfloat16 becomes float32.
    """
    if is_index(path := local_path(path)):
        with read_shards(path) as tensors:
            yield tensors
    else:
        with read_tensors(path) as (tensors, _):
            yield tensors


def save_tensors(
    path: PathLike, tensors: Mapping[str, object], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes a plain safetensors file, one tensor at a time, whole or not at all."""
    texts = dict(metadata or {})
    for key, text in texts.items():
        if not (isinstance(key, str) and isinstance(text, str)):
            raise ArgumentError(f"`metadata` maps text to text, and not {key!r} to {text!r}.")
    if METADATA in tensors:
        raise ArgumentError(f"No tensor can be named `{METADATA}`. Pass `metadata=` instead.")
    require_one_file(path)
    lazy = as_lazy(tensors, "save")
    replace_file_by(path, lambda file: write_tensors(file, lazy, lambda: texts))


def require_one_file(path: PathLike) -> None:
    if is_index(local_path(path)):
        raise ArgumentError(f"{path} names an index, but shards are not written. Name one file.")


def as_lazy(tensors: Mapping[str, object], verb: str) -> dict[str, LazyTensor]:
    """Checks arrays of any library, and keeps no copies of them."""
    return {name: _lazy(name, tensor, verb) for name, tensor in tensors.items()}


def _lazy(name: object, tensor: object, verb: str) -> LazyTensor:
    if not isinstance(name, str):
        raise ArgumentError(f"A tensor's name is text, and not {name!r}.")
    if isinstance(tensor, LazyTensor):
        return tensor
    if type(tensor) is np.ndarray and tensor.dtype.kind in "fiubc" and tensor.dtype.isnative:
        return LazyTensor(tensor.shape, tensor.dtype, tensor.view)
    if type(tensor) is np.ndarray and is_bfloat16(tensor.dtype):
        return bfloat16_tensor(tensor.shape, partial(tensor.view, np.uint16))
    try:
        array = np.asarray(snapshot(tensor))
    except DLPluginsError as error:
        raise CheckpointError(f"Cannot {verb} `{name}`. {error}") from None
    return LazyTensor(array.shape, array.dtype, partial(snapshot, tensor), is_fresh=True)
