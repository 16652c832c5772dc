"""What the studies' tables and plots share."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from experiments.comparison import summary

Runs = Sequence[summary.Run]
Drawing = tuple[list[str], Figure]
"""A study's tables, in Markdown, and its plot."""


def at(arm: Runs, key: str, place: int = -1) -> np.ndarray:
    """Returns each seed's last value of a metric, or with `place=0` its first."""
    return summary.by_step(arm, key)[1][:, place]


def mean_over_steps(arm: Runs, key: str, steps: slice = slice(None)) -> np.ndarray:
    """Returns each seed's mean of a metric over some steps."""
    return summary.by_step(arm, key)[1][:, steps].mean(1)


def by_seed(values: Iterable[float], digits: int = 2) -> str:
    """Formats each seed's value, in one cell of a table."""
    return " ".join(f"{value:.{digits}f}" for value in values)


def new_figure(size: tuple[float, float], caption: str, **grid: Any) -> tuple[Figure, list[Axes]]:
    """Returns a figure with a caption below it, and its empty panels. `grid` goes to `Figure.subplots`."""
    figure = Figure(figsize=size, layout="constrained")
    figure.subplots(**grid)
    figure.supxlabel(caption, fontsize="medium")
    for panel in figure.axes:
        summary.tidy(panel)
    return figure, figure.axes


def curves_figure(arms: summary.Arms, keys: Sequence[str], titles: Sequence[str] = ()) -> Figure:
    """Draws a panel for each training metric, with a line for each arm."""
    caption = "training step (lines: mean over seeds; bands: lowest to highest seed)"
    figure, panels = new_figure((max(2.75 * len(keys), 8), 3), caption, ncols=len(keys))
    for panel, key, title in zip(panels, keys, titles or keys, strict=True):
        summary.draw_curves(panel, arms, key, band=0.08)
        panel.set_title(title)
    summary.add_legend(figure, arms)
    return figure


def plain_ticks(axis: Axis, ticks: Sequence[int]) -> None:
    """Labels a logarithmic axis with these numbers alone."""
    axis.set_ticks(ticks, [str(tick) for tick in ticks])
    axis.set_minor_locator(NullLocator())
