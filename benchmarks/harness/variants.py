"""One contender raced against itself, on tasks of different sizes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.harness.trial import Task, Trial


@dataclass(frozen=True, kw_only=True)
class Variants(Task):
    contender: str
    tasks: Mapping[str, Task]
    # Different tasks have different results.
    tolerance: float = math.inf

    unit = "run"

    @property
    def contenders(self) -> Mapping[str, str]:
        return {label: task.contenders[self.contender] for label, task in self.tasks.items()}

    def trial(self, contender: str) -> Trial:
        return self.tasks[contender].trial(self.contender)
