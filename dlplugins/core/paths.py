"""What a path means when a user gives it."""

import os
import re
from pathlib import Path

from dlplugins.core.errors import ArgumentError

# A `Path` has collapsed `s3://bucket` to `s3:/bucket`. A single letter is a Windows drive.
_SCHEME = re.compile(r"[a-z][a-z0-9+.:-]+:([/\\]|$)", re.IGNORECASE)


def local_path(given: str | os.PathLike[str]) -> Path:
    """`given` with `~` expanded. A URL is refused, since it would become a folder named `s3:`."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str):
        raise ArgumentError(f"A path is a string or a `Path`, not {type(given).__name__}.")
    if "://" in text or _SCHEME.match(text):
        raise ArgumentError(
            f"{text!r} is a URL, and not a local path. Use a local file, and copy it yourself."
        )
    path = Path(text)
    if text.startswith("./") and (str(path).startswith("~") or _SCHEME.match(str(path))):
        return path.absolute()  # `Path` drops the `./` which says that the name is literal.
    try:
        return path.expanduser()
    except RuntimeError:
        if len(path.parts) == 1 and text != "~":  # A file such as `~backup`.
            return path
        raise ArgumentError(f"{text!r} starts with a home folder that does not exist.") from None
