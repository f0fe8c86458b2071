"""Reads annotations without failing on a name that only a type checker knows.

From Python 3.14 such a name needs no quotes, and is looked up when the annotation is read.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

_LENIENT: dict[str, Any] = {}
_LENIENT_SIGNATURE: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _LENIENT["format"] = _LENIENT_SIGNATURE["annotation_format"] = Format.FORWARDREF


def annotations_of(cls: type) -> dict[str, Any]:
    """Its own, and not those of its bases."""
    return inspect.get_annotations(cls, **_LENIENT)


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    return inspect.signature(function, **_LENIENT_SIGNATURE)
