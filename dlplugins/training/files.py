"""The checkpoint file: safetensors, with a JSON record and a checksum in its metadata."""

import errno
import glob
import json
import os
import shutil
import stat
import tempfile
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dlplugins.core.errors import ArgumentError, CheckpointError
from dlplugins.core.paths import local_path
from dlplugins.graph.arrays import Array
from dlplugins.training.dataset import digest
from dlplugins.training.migrations import migrate
from dlplugins.training.records import Record, Tensors

PathLike = str | os.PathLike[str]

FORMAT = 2
TRANSPOSING_BY_HAND = (
    "PyTorch's `Linear.weight` is the transpose of `Dense.weight`, and a square one looks the same "
    'either way. Transpose each by hand, as in `tensors["weight"] = tensors["weight"].T`, and then '
    'pass `layout="dlplugins"`, which takes tensors as they are.'
)
_HEADER_LENGTH_BYTES = 8
_ABANDONED_AFTER_SECONDS = 3600


def _checksum(record: str, tensors: Tensors) -> str:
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
    for left in folder.glob(f"{glob.escape(prefix)}.{'?' * 8}.partial"):
        with suppress(OSError):
            if time.time() - left.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                left.unlink()


def destination(path: PathLike) -> Path:
    """The file that writing `path` makes or replaces. A symbolic link leads to its target."""
    target = Path(os.path.realpath(local_path(path)))
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(errno.EISDIR, "Name a file, and not a folder", os.fspath(path))
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(target.stat().st_mode):
            raise ArgumentError(f"{path} is not a regular file, so it cannot be replaced.")
        # A rename asks only the folder's permission, and would replace a read-only file.
        os.close(os.open(target, os.O_WRONLY))
    return target


def require_writable(path: PathLike) -> None:
    """Raises now what writing `path` would raise after an epoch."""
    folder = destination(path).parent
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def write_file(path: PathLike, tensors: Tensors, record: Mapping[str, object]) -> None:
    from safetensors.numpy import save

    text = json.dumps(record)
    metadata = {"dlplugins_format": str(FORMAT), "record": text}
    replace_file(path, save(tensors, metadata | {"checksum": _checksum(text, tensors)}))


def _copy_permissions(target: Path, old: os.stat_result, temporary: Path) -> None:
    """As far as the user and the file system allow. What fails leaves it less open, never more."""
    new = temporary.stat()
    if new.st_gid != old.st_gid:
        with suppress(OSError):
            os.chown(temporary, -1, old.st_gid)
    with suppress(OSError):
        if temporary.stat().st_gid == old.st_gid:
            shutil.copystat(target, temporary)  # With any access control list.
            os.utime(temporary)
        else:
            # Who counts as the group has changed, so it and others get what both had.
            common = old.st_mode & (old.st_mode >> 3) & stat.S_IRWXO
            temporary.chmod(old.st_mode & stat.S_IRWXU | common << 3 | common)
    if new.st_uid != old.st_uid:
        with suppress(OSError):
            os.chown(temporary, old.st_uid, -1)


def replace_file(path: PathLike, content: bytes) -> None:
    """Whatever happens, `path` is left as the old file or as the whole of the new one."""
    target = destination(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:50]}"
    _remove_abandoned(target.parent, prefix)
    temporary = target.with_name(f"{prefix}.{os.urandom(4).hex()}.partial")
    old = target.stat() if target.exists() else None
    mode = 0o666 if old is None else old.st_mode & stat.S_IRWXU
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=mode)) as file:
            if old is not None:
                _copy_permissions(target, old, temporary)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_folder(target.parent)


def read_file(path: PathLike, takes_foreign: bool = False) -> tuple[Tensors, Record]:
    """The tensors and the record, as the current format has them. A foreign file has no record."""
    from safetensors import SafetensorError, safe_open

    path = local_path(path)
    with path.open("rb") as file:
        start = file.read(_HEADER_LENGTH_BYTES + 1)
    try:
        with safe_open(path, "numpy") as opened:  # type: ignore[no-untyped-call,unused-ignore]
            metadata = opened.metadata() or {}
            is_taken_as_foreign = takes_foreign and "dlplugins_format" not in metadata
            if not is_taken_as_foreign:
                _require_known_format(path, metadata.get("dlplugins_format"))
            tensors = {name: _tensor(opened, name) for name in list(opened.keys())}
    except SafetensorError as error:
        fault = f"is truncated or damaged: {error}"
        if start[_HEADER_LENGTH_BYTES:] not in (b"{", b""):
            fault = "is a foreign file: it is not in safetensors format."
        raise CheckpointError(f"{path} {fault}") from None
    if is_taken_as_foreign:
        return tensors, {}
    if metadata.get("checksum") != _checksum(metadata.get("record", ""), tensors):
        raise CheckpointError(f"{path} is damaged: its contents do not match their checksum.")
    record = json.loads(metadata["record"]) | {"format": int(metadata["dlplugins_format"])}
    migrate(tensors, record)
    return tensors, record


def _tensor(opened: Any, name: str) -> Array:
    try:
        return np.asarray(opened.get_tensor(name))
    except (TypeError, AttributeError):
        raise CheckpointError(
            f"`{name}` has the dtype {opened.get_slice(name).get_dtype()}, which NumPy lacks. "
            "Convert the file to float32."
        ) from None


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
