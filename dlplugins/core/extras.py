"""Optional libraries, which are imported where they are used."""

from importlib import import_module
from typing import Any

from dlplugins.core.errors import MissingExtraError


def import_extra(module: str, purpose: str, distribution: str | None = None) -> Any:
    """Imports `module`, or says how to install it: `distribution` is its name for pip."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise  # It is there, but something that it needs is not.
        raise MissingExtraError(
            f"{purpose} needs {package}: `pip install {distribution or package}`."
        ) from error
