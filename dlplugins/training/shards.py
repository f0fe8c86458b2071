"""Tensors that are spread over several safetensors files, which an index lists."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PureWindowsPath

from dlplugins.core.errors import CheckpointError
from dlplugins.training.deferred import LazyTensor
from dlplugins.training.tensor_files import read_tensors


def is_index(path: Path) -> bool:
    return path.name.lower().endswith(".index.json")


@contextmanager
def read_shards(index: Path) -> Iterator[dict[str, LazyTensor]]:
    """Links are not resolved: in a hub's cache, the shards' names lie only beside the index's."""
    tensors: dict[str, LazyTensor] = {}
    with ExitStack() as files:
        for shard, names in _names_by_shard(index).items():
            path = index.parent / shard
            if not path.is_file():
                raise CheckpointError(f"{index} lists the shard {shard!r}, which is missing.")
            held, _ = files.enter_context(read_tensors(path))
            if lacking := names - held.keys():
                raise CheckpointError(f"{path} lacks `{min(lacking)}`, which {index} lists in it.")
            if unlisted := held.keys() - names:
                raise CheckpointError(
                    f"{path} holds `{min(unlisted)}`, which {index} does not list in it."
                )
            tensors |= held
        yield dict(sorted(tensors.items()))


def _names_by_shard(index: Path) -> dict[str, set[str]]:
    try:
        content = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{index} is truncated or damaged: it is not JSON. {error}") from None
    places = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(places, dict) or not places:
        raise CheckpointError(f"{index} has no `weight_map` from tensors' names to their shards.")
    names: dict[str, set[str]] = {}
    for name, shard in places.items():
        if not _is_plain_name(shard):
            raise CheckpointError(
                f"{index} puts `{name}` in {shard!r}, which is not the name of a file beside it."
            )
        names.setdefault(shard, set()).add(name)
    return names


def _is_plain_name(shard: object) -> bool:
    """Windows has every system's separators, and drives too."""
    if not isinstance(shard, str) or shard in ("", ".."):
        return False
    return PureWindowsPath(shard).name == shard
