"""What do late rewards, noisy rewards, a bait and recurring states do to each credit, in episodes of 8 turns?

The measure is that of `horizons`. Theory says that crediting a turn with its own reward alone fails once rewards are
late, that credit which scales each reward apart takes a small bait over a large outcome, and that GiGPO gains where
states recur.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from experiments.comparison import summary
from experiments.studies import races

SEEDS = 10
ARMS = races.CREDITS
TASKS: dict[str, dict] = {
    "plain": {"horizon": 8},
    "noise": {"horizon": 8, "noise": 0.5},
    "recurring states": {"horizon": 8, "recur": True},
    "2 turns late": {"horizon": 8, "delay": 2},
    "paid at the end": {"horizon": 8, "delay": 8},
    "bait": {"horizon": 8, "delay": 8, "bait": 0.25},
}


def get_config() -> ConfigDict:
    return races.get_config()


def run(config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
    track = races.Races(config, workdir.with_name("races"))
    return [one for dials in TASKS.values() for one in track.of_every_credit(dials, seeds)]


def draw(found: Sequence[summary.Run]) -> tuple[list[str], Figure]:
    figure, tasks = Figure(figsize=(9, 5), layout="constrained"), races.by_task(found, TASKS)
    panels = figure.subplots(2, 3, sharex=True, sharey=True).ravel()
    for panel, (title, some) in zip(panels, tasks.items(), strict=True):
        arms = summary.by_label(some)
        for place, (arm, colour) in enumerate(zip(arms.values(), summary.COLOURS, strict=True)):
            episodes, solved = np.exp(races.log_episodes(arm)), np.array([run["solved"] for run in arm])
            panel.plot(episodes[solved], np.full(solved.sum(), place), ".", color=colour, alpha=0.4)
            panel.plot(episodes[~solved], np.full((~solved).sum(), place), "x", color=colour)
            panel.plot(races.geometric(np.log(episodes))[0], place, "|", color=colour, markersize=14, mew=2.5)
        panel.set(title=title, xscale="log", ylim=(len(arms) - 0.5, -0.5))
        panel.set_yticks(range(len(arms)), list(arms))
        races.plain_ticks(panel.xaxis, [20, 50, 100, 200, 600])
        summary.tidy(panel)
    figure.supxlabel("episodes needed (dots: seeds; crosses: unsolved; bars: geometric mean)", fontsize="medium")
    return races.tables(tasks), figure
