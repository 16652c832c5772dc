"""What the studies of `cues` share: each credit races to a score, at a learning rate that was tuned for it.

A step samples the same number of tokens under every credit, so fewer episodes are fewer tokens too.
"""

import functools
import itertools
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from envs.suites.cues import Drill
from experiments import runs
from experiments.comparison import paired, summary
from experiments.config import changed
from experiments.configs import cues
from experiments.studies.arms import kept, warmed_up
from experiments.studies.drawing import Drawing, Runs, new_figure, plain_ticks
from rl import State, Trainer
from rl.credit import Group, mt_grpo, reward_to_go
from sampling.episode import Episode, Request
from sampling.scripted import demonstrate

TARGET = 0.9
"""The chance of the correct move at which a run is solved. It starts near 0.5."""
SCORED_TURNS = 64
FIRST_RATE = 2e-3
TUNING_SEEDS = range(1000, 1006)
ByName = Mapping[str, Mapping[str, Any]]
"""The dials of each task, or the config keys of each credit."""


def shuffled_turns(group: Group, advantage: jax.Array) -> jax.Array:
    """`mt_grpo`'s credit, dealt out at random among each episode's turns. The group's log-probs are the seed."""
    key = jax.random.key(jax.lax.bitcast_convert_type(jnp.sum(jnp.asarray(group.logp)), jnp.uint32))
    places = jnp.where(group.turn_mask(), jax.random.uniform(key, group.turn_mask().shape), 2)
    return jnp.take_along_axis(mt_grpo().turn(group, advantage), jnp.argsort(places, axis=1), axis=1)


CREDITS: ByName = {
    "grpo_mr": {"credit": "grpo_mr"},
    "grpo_separate": {"credit": "grpo_separate"},
    "shuffled": {"credit": mt_grpo().replace(turn=shuffled_turns)},
    "mt_grpo": {"credit": "mt_grpo"},
    "reward_to_go": {"credit": "reward_to_go"},
    "gigpo": {"credit": "gigpo"},
    "mt_ppo": {"credit": "mt_ppo", "critic.level": "turn", "critic.learning_rate": 3e-2, "critic.updates": 2},
    "own_reward": {"credit": reward_to_go(gamma=0)},
}


def get_config() -> ConfigDict:
    """Returns the config `cues`, with the steps that a race may take and its first seed."""
    config = cues.get_config()
    config.update(steps=150, seed=20)
    return config


def run(
    config: ConfigDict,
    workdir: Path,
    seeds: int,
    tasks: ByName,
    credits: ByName = CREDITS,
    tuning: Mapping[str, range] = {},
) -> list[dict]:
    """Races every credit on each task. `tuning` has the seeds to tune on, for any task that takes other ones."""
    track = Races(config, workdir.with_name("races"), credits)
    return [one for name, dials in tasks.items() for one in track.of_every_credit(dials, seeds, tuning.get(name))]


class Races:
    """Runs races, and keeps each result in a folder, so that studies resume and share them."""

    def __init__(self, config: ConfigDict, folder: Path, credits: ByName = CREDITS) -> None:
        self._config, self._folder, self._credits = config, folder, credits
        self.start = functools.cache(self._warm_up)

    def of_every_credit(self, dials: Mapping[str, Any], seeds: int, tuning: range | None = None) -> list[dict]:
        """Returns a record for each credit and seed on one task. An unsolved run counts with all its episodes."""
        found = []
        for label in self._credits:
            rate = self._credits[label].get("optimizer.learning_rate") or self._tuned_rate(dials, label, tuning)
            for seed in range(self._config.seed, self._config.seed + seeds):
                result = self._result(dials, label, rate, seed, "test")
                found.append({"label": label, "seed": seed, "dials": dict(dials), "rate": rate, **result})
        return found

    def config_for(self, dials: Mapping[str, Any], keys: Mapping[str, Any]) -> ConfigDict:
        """Returns the config for a task's `data` keys, with some other keys changed."""
        return changed(self._config, {f"data.{name}": value for name, value in dials.items()} | dict(keys))

    def _warm_up(self, seed: int, critic: str | None = None) -> State:
        """Returns a seed's state at step 0. All tasks share it, so it is warmed up on the longest."""
        _, state = warmed_up(self.config_for({"horizon": 32}, {"seed": seed, "critic.level": critic}))
        return jax.device_get(state)

    def _tuned_rate(self, dials: Mapping[str, Any], label: str, seeds: range | None) -> float:
        """Doubles or halves the rate for as long as the tuning seeds then need fewer episodes.

        A high rate can lock a wrong move in. So a rate's trial ends at its first unsolved seed. The longer trial wins.
        """

        def cost(rate: float) -> tuple[int, float]:
            results = (self._result(dials, label, rate, seed, "dev") for seed in seeds or TUNING_SEEDS)
            solved = list(itertools.takewhile(lambda result: result["solved"], results))
            return -len(solved), sum(math.log(result["episodes"]) for result in solved)

        rate = FIRST_RATE
        for factor in (2, 0.5):
            while cost(rate * factor) < cost(rate):
                rate *= factor
        return rate

    def _result(self, dials: Mapping[str, Any], label: str, rate: float, seed: int, split: str) -> dict[str, Any]:
        task = ",".join(f"{name}={value}" for name, value in dials.items())
        path = self._folder / task / f"{label}-{rate:g}-{split}-{seed}.json"

        def compute() -> dict[str, Any]:
            keys = {**self._credits[label], "optimizer.learning_rate": rate, "seed": seed, "data.split": split}
            config = self.config_for(dials, keys)
            result = race(config, self.start(seed, config.critic.level))
            print(f"{task}  {path.stem}  {result}", flush=True)
            return result

        return kept(path, compute)


def race(config: ConfigDict, start: State) -> dict[str, Any]:
    """Trains until the chance of the correct move on held-out turns is `TARGET`. It interpolates the last step."""
    trainer, untrained = runs.load(config)
    state = jax.tree.map(jnp.array, start).replace(memory=untrained.memory, curriculum=untrained.curriculum)
    best_play = _best_play(trainer, start)
    step_times = []

    def score() -> float:
        return float(np.exp(np.concatenate(state.policy.logp(best_play))).mean())

    before = now = score()
    while state.step < config.steps and now < TARGET:
        began = time.process_time()
        state, _, _ = trainer.step(state)
        step_times.append(time.process_time() - began)
        before, now = now, score()
    overshoot = (now - TARGET) / (now - before) if now >= TARGET else 0
    episodes = (state.step - overshoot) * config.batch.tasks * config.batch.group
    seconds = state.step * float(np.median(step_times))  # The median leaves compiling out.
    return {"episodes": round(episodes, 1), "solved": now >= TARGET, "seconds": round(seconds, 2)}


def _best_play(trainer: Trainer, state: State) -> list[Episode]:
    """Returns the episodes that the best policy would play on some held-out tasks."""
    suite, sampler, horizon = trainer.suite, state.policy.sampler, trainer.settings.data["horizon"]
    episodes = []
    for task in suite.eval[: math.ceil(SCORED_TURNS / horizon)]:
        moves = suite.env(task).play(Drill.best_move)
        episodes.append(demonstrate(Request(suite.env, task), moves, sampler.chat, sampler.settings))
    return episodes


def by_task(found: Runs, tasks: ByName) -> dict[str, list[summary.Run]]:
    """Groups records by the name of their task."""
    return {name: [run for run in found if run["dials"] == dials] for name, dials in tasks.items()}


def log_episodes(arm: Runs) -> np.ndarray:
    """Returns the logarithm of the episodes that each run needed."""
    return np.log([run["episodes"] for run in arm])


def geometric(logs: np.ndarray) -> np.ndarray:
    """Returns the geometric mean and the ends of its 95% t interval, given logarithms."""
    return np.exp(paired.bounds(logs))


def tables(tasks: Mapping[str, Runs]) -> list[str]:
    """Tabulates the episodes that each credit needs on each task, and how many times fewer than the first credit."""
    columns = [summary.by_label(found) for found in tasks.values()]
    baseline = next(iter(columns[0]))
    needed, faster = [["Episodes needed", *tasks]], [[f"Times faster than `{baseline}`", *tasks]]
    for label in columns[0]:
        needed.append([label, *(_needed(arms[label]) for arms in columns)])
        if label != baseline:
            faster.append([label, *(_lead(arms[label], arms[baseline]) for arms in columns)])
    return [summary.markdown(needed), summary.markdown(faster)]


def _lead(arm: Runs, baseline: Runs) -> str:
    if not any(run["solved"] for run in arm):
        return "never solved"
    return "{:.2f} ({:.2f} to {:.2f})".format(*geometric(log_episodes(baseline) - log_episodes(arm)))


def _needed(arm: Runs) -> str:
    unsolved = sum(not run["solved"] for run in arm)
    if unsolved == len(arm):
        return "never"
    return f"{geometric(log_episodes(arm))[0]:.0f}" + (f" ({unsolved} unsolved)" if unsolved else "")


def draw_by_task(found: Runs, tasks: ByName, size: tuple[float, float], rows: int = 1) -> Drawing:
    """Returns the `tables`, and a figure with a panel for each task and a dot for each run."""
    by_name = by_task(found, tasks)
    caption = "episodes needed (dots: seeds; crosses: unsolved; bars: geometric mean)"
    figure, panels = new_figure(size, caption, nrows=rows, ncols=len(tasks) // rows, sharex=True, sharey=True)
    for panel, (title, some) in zip(panels, by_name.items(), strict=True):
        arms = summary.by_label(some)
        for place, (arm, colour) in enumerate(zip(arms.values(), summary.COLOURS, strict=False)):
            episodes, solved = np.exp(log_episodes(arm)), np.array([run["solved"] for run in arm])
            panel.plot(episodes[solved], np.full(solved.sum(), place), ".", color=colour, alpha=0.4)
            panel.plot(episodes[~solved], np.full((~solved).sum(), place), "x", color=colour)
            panel.plot(geometric(np.log(episodes))[0], place, "|", color=colour, markersize=14, mew=2.5)
        panel.set(title=title, xscale="log", ylim=(len(arms) - 0.5, -0.5))
        panel.set_yticks(range(len(arms)), list(arms))
        plain_ticks(panel.xaxis, [20, 60, 200, 600])
    return tables(by_name), figure
