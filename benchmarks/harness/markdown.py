"""Tables and quantities as Markdown text."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def duration(seconds: float) -> str:
    for unit, size in (("us", 1e-6), ("ms", 1e-3)):
        if seconds / size < 999.5:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"


def yes_or_no(condition: bool) -> str:
    return "yes" if condition else "no"


def show(*blocks: str) -> None:
    for block in blocks:
        print(f"{block}\n", flush=True)
