"""What `fit` returns."""

from itertools import zip_longest
from typing import Any

from dlplugins.core.extras import import_extra
from dlplugins.core.markup import card, table


class History(dict[str, list[float]]):
    """Each metric's value at each epoch. Those on the validation data start with `val_`."""

    @property
    def epochs(self) -> int:
        return max(map(len, self.values()), default=0)

    def add(self, metrics: dict[str, float]) -> None:
        """A metric that an epoch lacks is NaN there, so that the lists stay in step."""
        before = self.epochs
        for name in dict.fromkeys([*self, *metrics]):
            self.setdefault(name, [float("nan")] * before).append(float(metrics.get(name, "nan")))

    def _repr_html_(self) -> str:
        columns = [[f"{value:.4g}" for value in values] for values in self.values()]
        rows = zip_longest(range(1, self.epochs + 1), *columns, fillvalue="")
        count = f"{self.epochs} epoch{'s' * (self.epochs != 1)}"
        return card("History", count, table(("epoch", *self), rows))

    def plot(self) -> Any:
        """A matplotlib figure with a panel for each metric, training beside validation."""
        pyplot = import_extra("matplotlib.pyplot", "Plotting")
        names = list(dict.fromkeys(name.removeprefix("val_") for name in self)) or ["loss"]
        figure, panels = pyplot.subplots(
            1, len(names), figsize=(4.5 * len(names), 3.2), squeeze=False, layout="constrained"
        )
        for panel, name in zip(panels[0], names, strict=True):
            for key, label in ((name, "training"), (f"val_{name}", "validation")):
                if key in self:
                    panel.plot(range(1, self.epochs + 1), self[key], ".-", label=label)
                    panel.legend()
            panel.set_xlabel("epoch")
            panel.set_ylabel(name, parse_math=False)
            panel.locator_params(axis="x", integer=True)
        return figure
