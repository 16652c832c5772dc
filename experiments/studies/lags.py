"""Does `fitted` gain where rewards come soon, and lose nothing where they come late or mislead?

The measure is that of `horizons`, on the drill with 32 turns.
"""

from functools import partial

from ml_collections import ConfigDict

from experiments.config import changed
from experiments.studies import races

SEEDS = 20
ARMS = {name: {"credit": name} for name in ("reward_to_go", "fitted")}
TASKS: dict[str, dict] = {
    "at once": {"horizon": 32},
    "2 turns late": {"horizon": 32, "delay": 2},
    "paid at the end": {"horizon": 32, "delay": 32},
    "bait": {"horizon": 32, "delay": 32, "bait": 0.25},
}
TUNING = dict.fromkeys(["at once", "2 turns late"], range(1000, 1020))
"""A cleaner gradient bears rates at which a wrong move is locked in now and then, which six seeds often miss."""

run = partial(races.run, tasks=TASKS, credits=ARMS, tuning=TUNING)
draw = partial(races.draw_by_task, tasks=TASKS, size=(10, 2.2))


def get_config() -> ConfigDict:
    """Returns the config of the races, with seeds that had no part in the design of `fitted`."""
    return changed(races.get_config(), {"seed": 40})
