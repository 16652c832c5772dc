"""One held-out score of a comparison, as a figure of the width of a paper's column."""

import re

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from experiments.comparison.paired import bounds
from experiments.comparison.summary import COLOURS, SPLITS, Arms, Run, by_step, tidy

AXES = {
    "steps": "training steps",
    "episodes": "episodes sampled",
    "tokens": "tokens sampled",
    "time": "seconds of training",
}
LINES = "-", "--", "-.", ":"
"""So that the arms differ in grey too."""


def score_figure(arms: Arms, key: str, against: str) -> Figure:
    """Each arm's mean over its seeds, in its 95% t interval. A point lies at the mean of what the seeds had spent."""
    figure = Figure(figsize=(4.2, 3.1), layout="constrained")
    panel, lines = figure.subplots(), []
    for index, arm in enumerate(arms.values()):
        steps, scores = by_step(arm, key)
        spent = np.mean([[_spent(run, against, step) for step in steps] for run in arm], axis=0)
        mean, low, high = np.reshape([bounds(column) for column in scores.T], (-1, 3)).T
        colour, marker = COLOURS[index % len(COLOURS)], "os^Dv"[index % 5] if len(steps) < 16 else ""
        lines += panel.plot(spent, mean, LINES[index % len(LINES)], color=colour, marker=marker, markersize=4)
        panel.fill_between(spent, low, high, color=colour, alpha=0.15, linewidth=0)
    everything = np.concatenate([by_step(arm, key)[1].ravel() for arm in arms.values()])
    if np.all((everything >= 0) & (everything <= 1)):  # A share's interval may reach past what a share can be.
        bottom, top = panel.get_ylim()
        panel.set_ylim(max(bottom, -0.02), min(top, 1.02))
    panel.set_xlabel(AXES[against])
    panel.set_ylabel(_in_words(key), parse_math=False)
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=against != "time", steps=[1, 2, 4, 5, 10]))
    for text in panel.legend(lines, list(arms), frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)
    tidy(panel)
    return figure


def _spent(run: Run, against: str, step: int) -> float:
    if against == "steps":
        return step
    curve = run.get("episodes") if against == "episodes" else run.get("spent", {}).get(against)
    if curve is None:
        raise ValueError(f"These results do not record {against}. Run the comparison again, without --redraw.")
    return dict(curve).get(step, np.nan)


def _in_words(key: str) -> str:
    split, _, name = key.partition("/")
    name = re.sub(r"^by/([^/]+)/([^/]+)/(.*)", r"\3 where \1 is \2", name)
    return f"{re.sub('^(rewards|metrics)/', '', name)} ({SPLITS[f'{split}/']})"
