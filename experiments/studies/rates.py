"""Does one step limit let three tasks learn at 1, 10 and 100 times their tuned learning rates?"""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from experiments import runs
from experiments.comparison import paired, summary
from experiments.config import changed, load_config
from experiments.studies.arms import kept, warmed_up, with_unbiased_default
from experiments.studies.drawing import Drawing, Runs, new_figure
from rl import State


class Race(NamedTuple):
    """How a shipped config is trained and scored.

    Attributes:
        target: A run has solved its task once the mean `score` of a `window` of training steps reaches this.
        steps: Twice as many as the tuned rate needed for that, on the seeds with which the limit was designed.
        split: The evaluation that gives the final score.
    """

    score: str
    target: float
    window: int
    steps: int
    split: str


TASKS = {
    "lab": Race("exact_match", 0.8, 3, 92, "eval"),
    "cues": Race("correct", 0.9, 8, 62, "eval_sampled"),
    "gem": Race("reward", 0.8, 20, 492, "eval"),
}
TUNED = "1x, no limit"
ARMS = {"1x": 1, "10x": 10, "100x": 100, TUNED: 1}
"""Each arm's factor on the config's rate."""
SEEDS = 20
POINTS = 30
"""The length of a stored curve."""


def get_config() -> ConfigDict:
    """Each task keeps its own config, so only the first seed is read from this one."""
    return changed(load_config("base"), {"seed": 100})


def run(config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
    """Trains every arm on each task and seed."""
    numbers = range(config.seed, config.seed + seeds)
    by_seed = (kept(workdir / f"{task}-{seed}.json", every_arm, task, seed) for task in TASKS for seed in numbers)
    return [one for arms in by_seed for one in arms]


def every_arm(task: str, seed: int, split: str = "test") -> list[dict]:
    """A record for each arm, all from one warm-up."""
    race = TASKS[task]
    config = changed(load_config(task), {"seed": seed, "steps": race.steps, "data.split": split})
    config = with_unbiased_default(config)
    config.eval.sampled_tasks = 64 if race.split == "eval_sampled" else 0
    start, found = jax.device_get(warmed_up(config)[1]), dict[str, dict]()
    for label, factor in ARMS.items():
        keys: dict[str, Any] = {"optimizer.learning_rate": factor * config.optimizer.learning_rate}
        if label == TUNED and not found["1x"]["cuts"]:  # A limit that never acts changes nothing, bit for bit.
            found[label] = found["1x"]
        else:
            limit = {"optimizer.step_limit": None} if label == TUNED else {}
            found[label] = train(changed(config, keys | limit), start, race)
    return [{"task": task, "label": label, "seed": seed, **result} for label, result in found.items()]


def train(config: ConfigDict, start: State, race: Race) -> dict[str, Any]:
    """One run. It has collapsed if its training score ends without half of what it had gained at its best."""
    trainer, state, rows = runs.load(config)[0], jax.tree.map(jnp.array, start), []
    while state.step < config.steps:
        state, row, _ = trainer.step(state)
        rows.append(row)
    scores = np.array([row[race.score] for row in rows])
    smooth = np.convolve(scores, np.full(race.window, 1 / race.window), "valid")
    reached = np.flatnonzero(smooth >= race.target)
    first, last = smooth[0], scores[-len(scores) // 10 :].mean()
    return {
        "final": round(trainer.evaluate(state)[0][f"{race.split}/{race.score}"], 4),
        "solved": bool(len(reached)),
        "steps": int(reached[0]) + race.window if len(reached) else race.steps,
        "collapsed": bool(last < (first + smooth.max()) / 2),
        "cuts": sum(row.get("step_kept", 1) < 1 for row in rows),
        "curve": [round(float(part.mean()), 3) for part in np.array_split(scores, POINTS)],
    }


def draw(found: Runs) -> Drawing:
    """A table of all the tasks, and each arm's mean training score."""
    table = [["Task", "Rate", "Final score", "Less the tuned run's", "Collapsed", "Unsolved", "Times the episodes"]]
    figure, panels = new_figure((9, 3), "step", ncols=len(TASKS))
    for panel, (task, race) in zip(panels, TASKS.items(), strict=True):
        arms = summary.by_label([one for one in found if one["task"] == task])
        for label, colour in zip(sorted(arms, key=lambda label: label != TUNED), summary.COLOURS, strict=False):
            table.append([f"`{task}`", label, *_cells(arms[label], arms[TUNED])])
            steps = (np.arange(POINTS) + 0.5) * race.steps / POINTS
            curve = np.mean([one["curve"] for one in arms[label]], 0)
            width = 4 if label == TUNED else 1.5  # Wide, to show beneath an arm that equals it.
            panel.plot(steps, curve, color=colour, label=label, linewidth=width)
        panel.set(title=task, ylabel=f"{race.score} in training")
    panels[0].legend()
    return [summary.markdown(table)], figure


def _cells(arm: Runs, tuned: Runs) -> list[str]:
    def column(some: Runs, name: str) -> np.ndarray:
        return np.array([one[name] for one in some], float)

    gain = "{:+.2f} ({:+.2f} to {:+.2f})".format(*paired.bounds(column(arm, "final") - column(tuned, "final")))
    ratio = np.exp(paired.bounds(np.log(column(arm, "steps") / column(tuned, "steps"))))
    counts = (f"{count:.0f}" for count in (column(arm, "collapsed").sum(), len(arm) - column(arm, "solved").sum()))
    cells = [gain, *counts, "{:.2f} ({:.2f} to {:.2f})".format(*ratio)]
    return [f"{column(arm, 'final').mean():.2f}", *(["", *cells[1:3], ""] if arm is tuned else cells)]
