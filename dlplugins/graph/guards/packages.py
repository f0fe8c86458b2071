"""Which modules' code a trace's guards are learnt from."""

import os
import sys
from enum import Enum


class Trust(Enum):
    USER = "everything that it reads is watched"
    LIBRARY = "its globals are taken as fixed, but what it reads of its arguments is watched"
    FRAMEWORK = "it is ours: only what it reads of a model is watched"
    NUMERIC = "it only computes from arrays, which are watched whole"
    TOOL = "neither it nor anything that it calls bears on the result"


_PACKAGES = {
    Trust.FRAMEWORK: "dlplugins plugins_contrib",
    Trust.LIBRARY: "scipy sklearn toolz returns",
    Trust.NUMERIC: "numpy pandas polars torch jax jaxlib cupy tensorflow ml_dtypes abc typing re",
    Trust.TOOL: (
        "importlib _frozen_importlib logging warnings _py_warnings linecache traceback pdb bdb "
        "weakref _weakrefset codecs encodings IPython ipykernel debugpy _pydevd_bundle _pytest "
        "tqdm rich loguru matplotlib"
    ),
}
_TRUST = {package: trust for trust, names in _PACKAGES.items() for package in names.split()}
_STANDARD_LIBRARY = os.__file__.removesuffix("os.py")


class _ByModule(dict[object, Trust]):
    def __missing__(self, module: object) -> Trust:
        package = str(module).partition(".")[0]
        file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD_LIBRARY
        is_standard = package in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY)
        if package.startswith("namedtuple_"):  # The constructors that Python generates.
            return self.setdefault(module, Trust.NUMERIC)
        return self.setdefault(
            module, _TRUST.get(package, Trust.LIBRARY if is_standard else Trust.USER)
        )


TRUST = _ByModule()
"""By the name of a module."""


def is_users(thing: object) -> bool:
    """Whether a class or a function was defined by the user, or by a library that we do not know."""
    return TRUST[getattr(thing, "__module__", None)] is Trust.USER
