"""Which credit gains when only the end is paid, and episodes pass through the same states?

The measure is that of `horizons`, on the drill with 16 turns. A wrong move leaves the policy where it was.
"""

from functools import partial

from experiments.studies import races

SEEDS = 20
ARMS = {name: {"credit": name} for name in ("grpo_mr", "gigpo", "hgpo", "graph_gpo", "state_graph")}
TASKS = {"recurring states, paid at the end": {"horizon": 16, "delay": 16, "recur": True}}

get_config = races.get_config
run = partial(races.run, tasks=TASKS, credits=ARMS)
draw = partial(races.draw_by_task, tasks=TASKS, size=(7, 2.8))
