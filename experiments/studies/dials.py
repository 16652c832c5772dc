"""What do late rewards, noisy rewards, a bait and recurring states do to each credit, in episodes of 8 turns?

The measure is that of `horizons`. Theory says that crediting a turn with its own reward alone fails once rewards are
late, that credit which scales each reward apart takes a small bait over a large outcome, and that GiGPO gains where
states recur.
"""

from functools import partial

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

get_config = races.get_config
run = partial(races.run, tasks=TASKS)
draw = partial(races.draw_by_task, tasks=TASKS, size=(9, 5), rows=2)
