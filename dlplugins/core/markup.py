"""HTML for notebooks. Everything passes through here, so that users' text stays text."""

from collections.abc import Iterable, Sequence
from html import escape

_MOST_ROWS = 60
_CELL = 'style="text-align:left;padding:.25em .8em"'


class Html(str):
    """Text that is markup already."""


def element(tag: str, *contents: object, attributes: str = "") -> Html:
    inner = "".join(each if isinstance(each, Html) else escape(str(each)) for each in contents)
    return Html(f"<{tag}{' ' * bool(attributes)}{attributes}>{inner}</{tag}>")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    """A long one loses its middle. An empty one is nothing."""

    def line(tag: str, cells: Sequence[object]) -> Html:
        filled = [*cells, *[""] * (len(headings) - len(cells))]  # Or its stripe would stop short.
        return element("tr", *(element(tag, cell, attributes=_CELL) for cell in filled))

    shown = list(rows)
    if len(shown) > _MOST_ROWS:
        kept = _MOST_ROWS // 4
        shown[kept:-kept] = [[f"… {len(shown) - 2 * kept:,} more"]]
    if not shown:
        return Html()
    body = element("tbody", *(line("td", row) for row in shown))
    return element("table", element("thead", line("th", headings)), body)


def preformatted(text: str) -> Html:
    """JupyterLab would set a bare `pre` in a proportional font, and its columns would wander."""
    return element("pre", text, attributes='style="font:.9em monospace"')


def card(title: str, summary: str, *parts: Html) -> str:
    """The classes keep MathJax from reading a `$` in a name."""
    heading = element("div", element("b", title), " ", summary)
    return str(element("div", heading, *parts, attributes='class="tex2jax_ignore mathjax_ignore"'))
