"""What the scripts that write a list into a page share."""

import textwrap
from pathlib import Path

END = "<!-- End of the list -->"


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def paragraph(text):
    return textwrap.fill(text, width=100, break_long_words=False, break_on_hyphens=False)


class Listing:
    """The part of `page` that `script` writes, from the blocks of Markdown that `blocks()` gives."""

    def __init__(self, script, page, blocks):
        self.script = f"docs/{Path(script).name}"
        self.page, self._blocks = Path(script).with_name(page), blocks

    def updated(self):
        """The whole page, as it should be."""
        text, start = self.page.read_text(encoding="utf-8"), f"<!-- Written by {self.script} -->"
        listing = "\n\n".join([start, *self._blocks()])
        return f"{text[: text.index(start)]}{listing}\n\n{text[text.index(END) :]}"

    def write(self):
        self.page.write_text(self.updated(), encoding="utf-8")
