"""A plot of the loss that redraws itself in a notebook."""

import io
import time
from typing import Any

import numpy as np

from dlplugins import Incidental, Positive, Training, hookimpl, import_extra

_MOST_POINTS = 1000
_MOST_TIME_DRAWING = 0.1


class LivePlot(Training):
    """Plots the loss of each step, and the validation loss of each epoch, under the running cell.

    It redraws every `plot_seconds`, or less often if drawing would take a tenth of the time.
    """

    plot_seconds: Incidental[Positive] = 1.0

    def __init__(self) -> None:
        import_extra("IPython", "LivePlot", "ipython")
        import_extra("matplotlib", "LivePlot")
        self._live_plot = _Plot()

    @hookimpl
    def after_train(self, step: int, value: object) -> None:
        if self.is_leader and isinstance(value, float | np.number | np.ndarray):
            self._live_plot.add(step, float(value if not np.ndim(value) else np.sum(value)))
            self._live_plot.refresh(self.plot_seconds)

    @hookimpl
    def after_epoch(self, metrics: dict[str, float]) -> None:
        if "val_loss" in metrics:
            self._live_plot.validated.append((self.step, metrics["val_loss"]))


class _Plot:
    """A long run is kept as the means of ever wider spans of steps."""

    def __init__(self) -> None:
        self.validated: list[tuple[int, float]] = []
        self._sums: list[list[float]] = []  # Of steps, of losses and of ones, for each span.
        self._span = 1
        self._output: Any = None
        self._due = 0.0

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_output": None, "_due": 0.0}

    def add(self, step: int, loss: float) -> None:
        if not self._sums or self._sums[-1][2] >= self._span:
            if len(self._sums) == _MOST_POINTS:
                self._sums = np.reshape(self._sums, (-1, 2, 3)).sum(axis=1).tolist()
                self._span *= 2
            self._sums.append([0.0, 0.0, 0.0])
        steps, losses, count = self._sums[-1]
        self._sums[-1] = [steps + step, losses + loss, count + 1]

    def refresh(self, seconds: float) -> None:
        start = time.monotonic()
        if start < self._due:
            return
        ipython = import_extra("IPython", "LivePlot")
        shell = ipython.get_ipython()
        if shell is not None and self._output is None:
            self._output = ipython.display.display(self._image(), raw=True, display_id=True)
            shell.events.register("post_run_cell", self._finish)
        elif shell is not None:
            self._output.update(self._image(), raw=True)
        self._due = start + max(seconds, (time.monotonic() - start) / _MOST_TIME_DRAWING)

    def _finish(self, result: object) -> None:
        """Shows the last steps. The next cell that trains gets a plot of its own."""
        shell = import_extra("IPython", "LivePlot").get_ipython()
        shell.events.unregister("post_run_cell", self._finish)
        output, self._output, self._due = self._output, None, 0.0
        output.update(self._image(), raw=True)

    def _image(self) -> dict[str, object]:
        figures = import_extra("matplotlib.figure", "LivePlot")
        figure = figures.Figure(figsize=(6, 2.8), layout="constrained")
        axes, (steps, losses, counts) = figure.subplots(), np.transpose(self._sums)
        axes.plot(steps / counts, losses / counts, linewidth=1, label="training")
        if self.validated:
            axes.plot(*np.transpose(self.validated), ".-", label="validation")
            axes.legend(loc="upper right", frameon=False)
        if losses.min() > 0 and np.ptp(np.log10(losses / counts)) > 1:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="step", ylabel="loss")
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(picture := io.BytesIO(), format="png", dpi=90)
        caption = f"The loss over {counts.sum():,.0f} steps"
        return {"image/png": picture.getvalue(), "text/plain": caption}
