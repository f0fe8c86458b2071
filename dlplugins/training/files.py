"""The checkpoint file: safetensors, with a JSON record and a checksum in its metadata."""

import json
import os
import secrets
import zlib
from pathlib import Path
from typing import Any

from dlplugins.core.errors import CheckpointError
from dlplugins.graph.arrays import Array
from dlplugins.training.dataset import digest

FORMAT = 1
_HEADER_LENGTH_BYTES = 8


def _checksum(record: str, tensors: dict[str, Array]) -> str:
    names = sorted(tensors)
    of_text = zlib.crc32(json.dumps([record, names]).encode())
    return f"{digest(map(tensors.__getitem__, names), of_text):08x}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file(
    path: str | os.PathLike[str], tensors: dict[str, Array], record: dict[str, Any]
) -> None:
    """Whatever happens, `path` is left as the old file or as the whole of the new one."""
    from safetensors.numpy import save

    text = json.dumps(record)
    content = save(
        tensors,
        {"dlplugins_format": str(FORMAT), "record": text, "checksum": _checksum(text, tensors)},
    )
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        temporary.write_bytes(content)
        _sync(temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    _sync(target.parent)


def read_file(path: str | os.PathLike[str]) -> tuple[dict[str, Array], dict[str, Any]]:
    from safetensors import SafetensorError, safe_open

    with Path(path).open("rb") as file:
        start = file.read(_HEADER_LENGTH_BYTES + 1)
    try:
        with safe_open(path, "numpy") as opened:  # type: ignore[no-untyped-call,unused-ignore]
            metadata = opened.metadata() or {}
            _require_known_format(path, metadata.get("dlplugins_format"))
            tensors = {name: opened.get_tensor(name) for name in list(opened.keys())}
    except SafetensorError as error:
        if start[_HEADER_LENGTH_BYTES:] not in (b"{", b""):
            raise CheckpointError(
                f"{path} is a foreign file: it is not in safetensors format."
            ) from None
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from None
    if metadata.get("checksum") != _checksum(metadata.get("record", ""), tensors):
        raise CheckpointError(f"{path} is damaged: its contents do not match their checksum.")
    return tensors, json.loads(metadata["record"])


def _require_known_format(path: object, version: str | None) -> None:
    if version is None or not version.isdecimal():
        raise CheckpointError(
            f"{path} is a foreign safetensors file, which dlplugins did not write. To take its "
            "weights, write `load(safetensors.numpy.load_file(path), model)`."
        )
    if int(version) > FORMAT:
        raise CheckpointError(
            f"{path} has format {version}, newer than this release's {FORMAT}. Upgrade dlplugins."
        )
