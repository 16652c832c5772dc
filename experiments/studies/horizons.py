"""How many episodes does each credit need, as episodes grow from 2 turns to 32?

The measure is the geometric mean, over seeds, of the episodes that a run needs, and its paired ratio to `grpo_mr`'s.
Turns are independent here. Theory then says that crediting each turn with its own reward gains up to a factor of the
horizon, and that crediting it with all later rewards gains up to 2.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from experiments.comparison import summary
from experiments.studies import races

SEEDS = 20
ARMS = races.CREDITS
TASKS = {f"{horizon} turns": {"horizon": horizon} for horizon in (2, 4, 8, 16, 32)}


def get_config() -> ConfigDict:
    return races.get_config()


def run(config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
    track = races.Races(config, workdir.with_name("races"))
    return [one for dials in TASKS.values() for one in track.of_every_credit(dials, seeds)]


def draw(found: Sequence[summary.Run]) -> tuple[list[str], Figure]:
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    panel, arms = figure.subplots(), summary.by_label(found)
    horizons = [dials["horizon"] for dials in TASKS.values()]
    for (label, arm), colour, marker in zip(arms.items(), summary.COLOURS, "osv^DPXo", strict=True):
        by_task = races.by_task(arm, TASKS).values()
        mean, low, high = np.transpose([races.geometric(races.log_episodes(some)) for some in by_task])
        panel.plot(horizons, mean, color=colour, marker=marker, markersize=5, label=label)
        panel.fill_between(horizons, low, high, color=colour, alpha=0.13, linewidth=0)
    panel.set(xscale="log", yscale="log")
    races.plain_ticks(panel.xaxis, horizons)
    races.plain_ticks(panel.yaxis, [10, 20, 50, 100, 200, 400])
    panel.set_xlabel("turns in an episode (lines: geometric mean over seeds; bands: its 95% interval)")
    panel.set_ylabel("episodes needed")
    figure.legend(loc="outside right center", frameon=False)
    summary.tidy(panel)
    return races.tables(races.by_task(found, TASKS)), figure
