"""Rewrites the list of supported functions in numpy.md: `python docs/list_functions.py`."""

import numpy as np
from listings import Listing, code, paragraph

from dlplugins import linalg, nn, special
from dlplugins.graph.dispatch import IMPLEMENTATIONS


def names_in(module):
    """The registry also holds operators, which are no function of NumPy's."""
    functions = (each for each in IMPLEMENTATIONS if not isinstance(each, type))
    return {each.__name__ for each in functions if getattr(module, each.__name__, None) is each}


def blocks():
    ufuncs = {name for name in names_in(np) if isinstance(getattr(np, name), np.ufunc)}
    groups = {
        "NumPy's ufuncs": ufuncs,
        "Other NumPy functions": names_in(np) - ufuncs,
        "np.linalg": names_in(np.linalg),
        "np.fft": names_in(np.fft),
        "np.lib.stride_tricks": names_in(np.lib.stride_tricks),
        "dlplugins.linalg": linalg.__all__,
        "dlplugins.special": special.__all__,
        "dlplugins.nn": {name for name in nn.__all__ if name.islower() and name != "init"},
    }
    for title, names in groups.items():
        yield f"### {title}"
        yield paragraph(code(sorted(names)))


LISTING = Listing(__file__, "numpy.md", blocks)

if __name__ == "__main__":
    LISTING.write()
