"""In Kuhn poker, does a policy find the best response to a fixed opponent, and how exploitable is self-play?"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from ml_collections import ConfigDict

from envs.suites.games import random_poker
from experiments import runs
from experiments.compare import changed
from experiments.comparison import summary
from experiments.configs import kuhn
from experiments.studies.arms import at
from experiments.studies.kuhn_values import UNIFORM, Strategy, best_response, exploitability, strategy_of, value
from rl.run.workdir import locate, replace

SEEDS = 5
EVERY = 5
ARMS: dict[str, dict] = {
    "first_against_random": {"seats.second": random_poker},
    "second_against_random": {"seats.first": random_poker},
    "self_play": {},
}
GAPS: dict[str, Callable[[Strategy], float]] = {
    "first_against_random": lambda own: best_response("first", UNIFORM) - value(own, UNIFORM),
    "second_against_random": lambda own: best_response("second", UNIFORM) + value(UNIFORM, own),
    "self_play": exploitability,
}
"""The chips a hand by which each arm's policy falls short of the best."""


def get_config() -> ConfigDict:
    return kuhn.get_config()


def run(config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
    found = []
    for seed in range(config.seed, config.seed + seeds):
        for label, keys in ARMS.items():
            if not (stored := locate(workdir / f"seed-{seed}" / f"{label}.json")).exists():
                gaps = _gaps(changed(config, {**keys, "seed": seed}), GAPS[label])
                replace(stored, json.dumps(gaps).encode())
            found.append({"label": label, "seed": seed, "curves": {"gap": json.loads(stored.read_bytes())}})
    return found


def _gaps(config: ConfigDict, gap: Callable[[Strategy], float]) -> list[list[float]]:
    """Trains a policy, and measures it exactly every few steps."""
    trainer, state = runs.load(config)
    for state, _ in trainer.warm_up(state):  # noqa: B007, B020
        pass
    points = []
    while True:
        if state.step % EVERY == 0 or state.step == config.steps:
            points.append([state.step, round(gap(strategy_of(state.policy)), 4)])
        if state.step == config.steps:
            return points
        state, _, _ = trainer.step(state)


def draw(found: Sequence[summary.Run]) -> tuple[list[str], Figure]:
    arms = summary.by_label(found)
    lines = [["Arm", "Chips short of the best, before RL", "After", "By seed"]]
    for label, arm in arms.items():
        before, after = at(arm, "gap", 0), at(arm, "gap")
        lines.append([label, *map(summary.interval, (before, after)), " ".join(f"{gap:.3f}" for gap in after)])
    figure = Figure(figsize=(9, 3), layout="constrained")
    titles = "first seat: short of the best response", "second seat: the same", "self-play: exploitability"
    for panel, arm, title in zip(figure.subplots(1, 3, sharey=True), arms.values(), titles, strict=True):
        steps, gaps = summary.by_step(arm, "gap")
        panel.plot(steps, gaps.T, color=summary.COLOURS[0], alpha=0.6, linewidth=1)
        panel.set_title(title, fontsize="medium")
        summary.tidy(panel)
    figure.axes[0].set(ylabel="chips a hand", ylim=(0, None))
    figure.supxlabel("training step (a line for each seed)", fontsize="medium")
    return [summary.markdown(lines)], figure
