"""The checkpoint file: safetensors, with a JSON record and a checksum in its metadata."""

import glob
import json
import os
import tempfile
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from dlplugins.core.errors import CheckpointError
from dlplugins.graph.arrays import Array
from dlplugins.training.dataset import digest

FORMAT = 1
_HEADER_LENGTH_BYTES = 8
_ABANDONED_AFTER_SECONDS = 3600


def _checksum(record: str, tensors: dict[str, Array]) -> str:
    names = sorted(tensors)
    of_text = zlib.crc32(json.dumps([record, names]).encode())
    return f"{digest(map(tensors.__getitem__, names), of_text):08x}"


def _sync_folder(folder: Path) -> None:
    """Makes a rename durable, where the system and the file system allow it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """A process that is killed while it saves leaves its temporary file behind."""
    for partial in folder.glob(f"{glob.escape(prefix)}.{'?' * 8}.partial"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                partial.unlink()


def require_writable(path: Path) -> None:
    """Raises now what writing `path` would raise after an epoch."""
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def write_file(
    path: str | os.PathLike[str], tensors: dict[str, Array], record: dict[str, Any]
) -> None:
    from safetensors.numpy import save

    text = json.dumps(record)
    content = save(
        tensors,
        {"dlplugins_format": str(FORMAT), "record": text, "checksum": _checksum(text, tensors)},
    )
    replace_file(path, content)


def replace_file(path: str | os.PathLike[str], content: bytes) -> None:
    """Whatever happens, `path` is left as the old file or as the whole of the new one."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:50]}"
    _remove_abandoned(target.parent, prefix)
    temporary = target.with_name(f"{prefix}.{os.urandom(4).hex()}.partial")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_folder(target.parent)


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
