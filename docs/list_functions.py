"""Rewrites the list of supported functions in numpy.md: `python docs/list_functions.py`."""

import textwrap
from pathlib import Path

import numpy as np

from dlplugins import nn
from dlplugins.graph.dispatch import IMPLEMENTATIONS

PAGE = Path(__file__).with_name("numpy.md")
START, END = "<!-- Written by docs/list_functions.py -->", "<!-- End of the list -->"


def names_in(module):
    """The registry also holds operators, which are no function of NumPy's."""
    functions = (each for each in IMPLEMENTATIONS if not isinstance(each, type))
    return {each.__name__ for each in functions if getattr(module, each.__name__, None) is each}


def listing():
    ufuncs = {name for name in names_in(np) if isinstance(getattr(np, name), np.ufunc)}
    groups = {
        "NumPy's ufuncs": ufuncs,
        "Other NumPy functions": names_in(np) - ufuncs,
        "np.linalg": names_in(np.linalg),
        "dlplugins.nn": {name for name in nn.__all__ if name.islower() and name != "init"},
    }
    sections = []
    for title, names in groups.items():
        text = textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), width=100)
        sections.append(f"### {title}\n\n{text}")
    return "\n\n".join([START, *sections, END])


def updated(page):
    return page[: page.index(START)] + listing() + page[page.index(END) + len(END) :]


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
