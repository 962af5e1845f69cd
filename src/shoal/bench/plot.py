"""Plots of benchmark results against message size."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from rich.filesize import decimal

type Lines = Mapping[str, Sequence[tuple[int, float]]]  # The (message size, value) points of each legend label.


def plot_panels(path: Path, title: str, panels: Mapping[str, Lines], *, is_speedup: bool = False) -> None:
    """Write `panels` side by side to `path`, each titled with its key. Speed-ups share a y axis with a line at 1x."""
    figure = Figure(figsize=(max(7, 5 * len(panels)), 4), layout="constrained")
    figure.suptitle(title)
    axes_row = figure.subplots(1, len(panels), sharey=is_speedup, squeeze=False)[0]
    labels = list(dict.fromkeys(label for lines in panels.values() for label in lines))
    handles = {}
    for axes, (panel_title, lines) in zip(axes_row, panels.items(), strict=True):
        for label, points in lines.items():
            sizes, values = zip(*sorted(points), strict=True)
            (handles[label],) = axes.plot(sizes, values, marker="o", markersize=4, color=f"C{labels.index(label)}")
        axes.set(title=panel_title, xlabel="message size", xscale="log", yscale="log")
        axes.xaxis.set_major_formatter(lambda size, _: decimal(int(size)))
        axes.yaxis.set_major_formatter("{x:g}x" if is_speedup else "{x:g}")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_formatter(NullFormatter())
        if is_speedup:
            axes.axhline(1, color="black", linewidth=1)
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=150)
