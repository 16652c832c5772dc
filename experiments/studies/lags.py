"""Does `fitted` gain where rewards come soon, and lose nothing where they come late or mislead?

The measure is that of `horizons`, on the drill with 32 turns.
"""

from functools import partial

from experiments.studies import races

SEEDS = 20
ARMS = {name: {"credit": name} for name in ("reward_to_go", "fitted")}
TASKS: dict[str, dict] = {
    "at once": {"horizon": 32},
    "2 turns late": {"horizon": 32, "delay": 2},
    "paid at the end": {"horizon": 32, "delay": 32},
    "bait": {"horizon": 32, "delay": 32, "bait": 0.25},
}

get_config = races.get_config
run = partial(races.run, tasks=TASKS, credits=ARMS)
draw = partial(races.draw_by_task, tasks=TASKS, size=(10, 2.2))
