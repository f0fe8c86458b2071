"""Replaces a file whole or not at all, and keeps its permissions."""

import errno
import glob
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from dlplugins.core.errors import ArgumentError
from dlplugins.core.paths import local_path

PathLike = str | os.PathLike[str]

_ABANDONED_AFTER_SECONDS = 3600
_WAITS_FOR_READERS = [0.01 * 2**n for n in range(9)] if sys.platform == "win32" else []
"""Windows replaces no file that is open, as a virus scanner's or another process's briefly is."""


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, the drive may still reorder the writes, or lose them.
        import fcntl

        with suppress(OSError):  # Not every file system can.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _rename(temporary: Path, target: Path) -> None:
    for seconds in _WAITS_FOR_READERS:
        with suppress(PermissionError):
            temporary.replace(target)
            return
        time.sleep(seconds)
    temporary.replace(target)


def _sync_folder(folder: Path) -> None:
    """Makes a rename durable, where the system and the file system allow it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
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
    replace_file_by(path, lambda file: file.write(content))


def replace_file_by(path: PathLike, write: Callable[[BinaryIO], object]) -> None:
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
            write(file)
            file.flush()
            _sync(file.fileno())
        _rename(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_folder(target.parent)
