"""A set of guards, compiled into one function, since it is checked before every native call."""

from collections.abc import Callable, Hashable
from functools import cached_property, lru_cache
from operator import is_
from typing import Any, NamedTuple

_BY_VALUE = frozenset([bool, int, str, bytes, frozenset, range])


def is_same(left: object, right: object) -> bool:
    """Whether no code could tell them apart, but by their identity."""
    if left is right or type(left) is not type(right):
        return left is right
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(is_same, left, right))
    if isinstance(left, float):
        return repr(left) == repr(right)
    return type(left) in _BY_VALUE and left == right


def _namespace() -> dict[str, Any]:
    return {"__name__": __name__, "is_same": is_same, "is_": is_}


class Guard(NamedTuple):
    """`test` is an expression that must stay true, with `{0}`, `{1}` and so on for its operands."""

    test: str
    operands: tuple[Any, ...]
    label: str

    def holds(self) -> bool:
        try:
            return bool(_as_function(self.test, len(self.operands))(*self.operands))
        except Exception:  # What it looks at has gone.
            return False


@lru_cache(maxsize=4096)
def _as_function(test: str, count: int) -> Any:
    names = [f"operand{at}" for at in range(count)]
    return eval(f"lambda {', '.join(names)}: {test.format(*names)}", _namespace())


class Guards:
    def __init__(self) -> None:
        self.by_subject: dict[Hashable, Guard] = {}

    def __len__(self) -> int:
        return len(self.by_subject)

    def __contains__(self, subject: Hashable) -> bool:
        return subject in self.by_subject

    def add(self, subject: Hashable, guard: Guard) -> None:
        """The first guard on a subject stands: it has the value from before the trace."""
        self.by_subject.setdefault(subject, guard)
        vars(self).pop("hold", None)

    def extend(self, other: "Guards") -> "Guards":
        self.by_subject = other.by_subject | self.by_subject
        vars(self).pop("hold", None)
        return self

    def broken(self) -> list[str]:
        """The labels of those that no longer hold."""
        return list(
            dict.fromkeys(each.label for each in self.by_subject.values() if not each.holds())
        )

    @cached_property
    def hold(self) -> Callable[[], bool]:
        namespace, tests = _namespace(), ["True"]
        for guard in self.by_subject.values():
            names = [f"operand{len(namespace) + at}" for at in range(len(guard.operands))]
            namespace.update(zip(names, guard.operands, strict=True))
            tests.append(f"({guard.test.format(*names)})")
        source = f"def hold():\n try: return {' and '.join(tests)}\n except Exception: return False"
        exec(source, namespace)
        check: Callable[[], bool] = namespace.pop("hold")
        return check
