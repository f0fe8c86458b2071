"""Knows SciPy's special functions by name, so that SciPy is never imported."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from dlplugins.core.origins import user_frame

F = TypeVar("F", bound=Callable[..., object])

SCIPY_UFUNCS: dict[str, Callable[..., Any]] = {}

# These are no ufuncs. They call `np.asarray` at once, so a layer cannot answer for them.
_INSTEAD = {
    "polygamma": "dlplugins.special.polygamma",
    **{name: f"nn.{name}" for name in ("logsumexp", "softmax", "log_softmax")},
}


def implements_scipy(name: str) -> Callable[[F], F]:
    """Registers what the ufunc of that `__name__` does when it is given a node."""

    def register(implementation: F) -> F:
        SCIPY_UFUNCS[name] = implementation
        return implementation

    return register


def scipy_implementation(function: Callable[..., object]) -> Callable[..., Any] | None:
    """None for another library's function of the same name."""
    homes = (sys.modules.get(each) for each in ("scipy.special", "scipy.special._ufuncs"))
    is_scipys = any(getattr(home, function.__name__, None) is function for home in homes)
    return SCIPY_UFUNCS.get(function.__name__) if is_scipys else None


def _is_of_linalg(frame: FrameType) -> bool:
    """Its functions may be wrapped, for stacks, in one that converts their arguments first."""
    homes = frame.f_globals.get("__name__"), getattr(frame.f_locals.get("f"), "__module__", None)
    return any(str(each).startswith("scipy.linalg") for each in homes)


def scipy_advice() -> str:
    """What to write instead, if it is one of SciPy's functions that wants an array of a node."""
    frame: FrameType | None = user_frame()
    while frame and str(frame.f_globals.get("__name__")).startswith(("scipy.", "numpy.")):
        if (name := frame.f_code.co_name) in _INSTEAD:
            return f" In place of `scipy.special.{name}`, write `{_INSTEAD[name]}`."
        if _is_of_linalg(frame):
            return (
                " In place of `scipy.linalg`, use `np.linalg`, or `dlplugins.linalg`, which has"
                " `solve_triangular`, `cho_factor`, `cho_solve` and `expm`."
            )
        frame = frame.f_back
    return ""
