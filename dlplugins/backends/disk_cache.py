"""Compiled code on disk, so that a second process need not make it again.

It holds native code, so only a file that the user alone can have written is read. Whatever goes
wrong here costs time, and nothing else.
"""

import hashlib
import os
import re
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

MOST_BYTES = 512 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size
_OURS = re.compile(r"[0-9a-f]{64}(\.\w+)?\.code")
# Opening a named pipe would otherwise wait for a writer.
_READING = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_unpruned: dict[Path, int] = {}
"""For each folder, the bytes that this process has added since it last measured that."""


def folder() -> Path | None:
    """`DLPLUGINS_CACHE_DIR` chooses another, or, if it is empty, none."""
    chosen = os.environ.get("DLPLUGINS_CACHE_DIR")
    if chosen is None:
        return platformdirs.user_cache_path("dlplugins", appauthor=False)
    return Path(chosen) if chosen else None


def _checksum(key: bytes, content: bytes) -> bytes:
    return hashlib.sha256(key + content).digest()


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # On Windows, the folder's access list protects it.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def read(key: bytes) -> bytes | None:
    if (place := folder()) is None:
        return None
    path = place / f"{key.hex()}.code"
    try:
        with open(path, "rb", opener=lambda name, _: os.open(name, _READING)) as file:
            status = os.fstat(file.fileno())
            is_sound = stat.S_ISREG(status.st_mode) and status.st_size <= MOST_BYTES
            stored = file.read() if is_sound and _is_private(status) else b""
    except OSError:
        return None
    checksum, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if checksum != _checksum(key, content):
        return None
    with suppress(OSError):
        os.utime(path)  # The least recently used go first.
    return content


def write(key: bytes, content: bytes) -> None:
    if (place := folder()) is None or len(content) > MOST_BYTES // 4:
        return
    with suppress(OSError):
        place.mkdir(0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".code", f"{key.hex()}.", place)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(key, content) + content)
            Path(partial).replace(place / f"{key.hex()}.code")
        finally:
            Path(partial).unlink(missing_ok=True)
        _unpruned[place] = _unpruned.get(place, MOST_BYTES) + len(content)
        if _unpruned[place] > MOST_BYTES // 64:
            _unpruned[place] = 0
            _prune(place)


def _prune(place: Path) -> None:
    """The folder may be the user's own, so only files with our kind of name are removed."""
    files = []
    for entry in os.scandir(place):
        with suppress(OSError):  # Another process may be pruning too.
            files += [(entry.stat(), entry.path)] if _OURS.fullmatch(entry.name) else []
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += status.st_size
        if total > MOST_BYTES:
            with suppress(OSError):
                Path(path).unlink()
