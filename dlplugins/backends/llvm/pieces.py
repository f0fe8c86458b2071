"""Cuts a module into pieces that are compiled side by side, and linked as they are loaded."""

import re
from typing import NamedTuple

from toolz import unique

from dlplugins.backends.llvm.builder import Module

_OWN = re.compile(r"@(f\d+\.own)")
_MOST_OPTIMISED_GLUE = 100_000
"""In characters. Allocating registers well for more takes longer than it could ever save."""


class Piece(NamedTuple):
    text: str
    is_optimised: bool


def pieces_of(module: Module, count: int) -> list[Piece]:
    """Up to `count` of about equal length, and one more if there is much glue."""
    texts = module.texts()
    glue = [name for name, text in texts.items() if text.partition("\n")[0].endswith("noinline {")]
    is_apart = sum(len(texts[name]) for name in glue) > _MOST_OPTIMISED_GLUE
    groups: list[list[str]] = [[] for _ in range(count)]
    lengths = [0] * count
    placed = module.inlined.union(glue if is_apart else ())
    for name in sorted((x for x in texts if x not in placed), key=lambda x: -len(texts[x])):
        at = lengths.index(min(lengths))
        groups[at].append(name)
        lengths[at] += len(texts[name]) // (3 if name in glue else 1)
    chosen = [(names, True) for names in groups if names] + [(glue, False)] * is_apart
    return [
        Piece(_text(module, texts, names, has_globals=at == 0), is_optimised)
        for at, (names, is_optimised) in enumerate(chosen)
    ]


def _text(module: Module, texts: dict[str, str], names: list[str], has_globals: bool) -> str:
    lines = [*module.declarations, *(f"define {texts[name]}" for name in names)]
    form = "@{} = global {} zeroinitializer" if has_globals else "@{} = external global {}"
    lines += [form.format(*each) for each in module.globals.items()]
    pending, seen = list(names), set(names)
    while pending:
        for called in [x for x in unique(_OWN.findall(texts[pending.pop()])) if x not in seen]:
            seen.add(called)
            if called in module.inlined:
                pending.append(called)
                lines.append(f"define internal {texts[called]}")
            else:
                lines.append(f"declare {texts[called].partition(' nounwind')[0]}")
    return "\n".join(lines)
