"""What do late rewards, noisy rewards, a bait and recurring states do to each credit, in episodes of 8 turns?

The measure is that of `horizons`. Theory says that crediting a turn with its own reward alone fails once rewards are
late, that credit which scales each reward apart takes a small bait over a large outcome, and that GiGPO gains where
states recur.
"""

from functools import partial

import numpy as np

from experiments.comparison import summary
from experiments.studies import races
from experiments.studies.drawing import Drawing, Runs, new_figure, plain_ticks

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

get_config = races.get_config
run = partial(races.run, tasks=TASKS)


def draw(found: Runs) -> Drawing:
    tasks = races.by_task(found, TASKS)
    caption = "episodes needed (dots: seeds; crosses: unsolved; bars: geometric mean)"
    figure, panels = new_figure((9, 5), caption, nrows=2, ncols=3, sharex=True, sharey=True)
    for panel, (title, some) in zip(panels, tasks.items(), strict=True):
        arms = summary.by_label(some)
        for place, (arm, colour) in enumerate(zip(arms.values(), summary.COLOURS, strict=True)):
            episodes, solved = np.exp(races.log_episodes(arm)), np.array([run["solved"] for run in arm])
            panel.plot(episodes[solved], np.full(solved.sum(), place), ".", color=colour, alpha=0.4)
            panel.plot(episodes[~solved], np.full((~solved).sum(), place), "x", color=colour)
            panel.plot(races.geometric(np.log(episodes))[0], place, "|", color=colour, markersize=14, mew=2.5)
        panel.set(title=title, xscale="log", ylim=(len(arms) - 0.5, -0.5))
        panel.set_yticks(range(len(arms)), list(arms))
        plain_ticks(panel.xaxis, [20, 50, 100, 200, 600])
    return races.tables(tasks), figure
