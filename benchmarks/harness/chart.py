"""The compiled step's lead on each workload, as a bar chart."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure


def draw_chart(leads: Mapping[str, float], targets: Sequence[float], path: Path) -> None:
    names = list(leads)
    figure = Figure(figsize=(6.4, 1.2 + 0.32 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, list(leads.values()), height=0.6, color="#6baed6")
    axes.scatter(targets, names, s=250, marker="|", color="black", label="target", zorder=3)
    for (name, lead), target in zip(leads.items(), targets, strict=True):
        axes.text(max(lead, target), name, f"  {lead:.2f}x", verticalalignment="center")
    axes.axvline(1, color="grey", linestyle=":", label="fastest peer")
    axes.set_xlabel("Compiled training step: times better than the fastest peer")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False, markerscale=0.7)
    figure.savefig(path)
