"""Tasks that call one function over and over."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.harness.trial import Task, Trial

Call = Callable[[], Any]


class Calling(Trial):
    def __init__(self, call: Call, checked: int, warm_up: int) -> None:
        self.call, self.checked_repetitions, self.warm_up_repetitions = call, checked, warm_up

    def repeat(self, count: int) -> Any:
        call = self.call
        for _ in range(count - 1):
            call()
        return call()


@dataclass(frozen=True, kw_only=True)
class CallTask(Task):
    """Each contender is a function from the task to a `Call`, which compiles at its first use."""

    checked_calls: int = 1
    warm_up_calls: int = 1

    unit = "call"

    def trial(self, contender: str) -> Trial:
        return Calling(self.build(contender), self.checked_calls, self.warm_up_calls)
