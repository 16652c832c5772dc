"""In Kuhn poker, does a policy find the best response to a fixed opponent, and how exploitable is self-play?"""

from collections.abc import Callable
from pathlib import Path

from ml_collections import ConfigDict

from envs.suites.games import random_poker
from experiments.comparison import summary
from experiments.config import changed
from experiments.configs import kuhn
from experiments.studies.arms import kept, warmed_up
from experiments.studies.drawing import Drawing, Runs, before_and_after, draw_seeds, new_figure
from experiments.studies.kuhn_values import UNIFORM, Strategy, best_response, exploitability, strategy_of, value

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

get_config = kuhn.get_config


def run(config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
    found = []
    for seed in range(config.seed, config.seed + seeds):
        for label, keys in ARMS.items():
            own = changed(config, {**keys, "seed": seed})
            gaps = kept(workdir / f"seed-{seed}" / f"{label}.json", _gaps, own, GAPS[label])
            found.append({"label": label, "seed": seed, "curves": {"gap": gaps}})
    return found


def _gaps(config: ConfigDict, gap: Callable[[Strategy], float]) -> list[list[float]]:
    """Trains a policy, and measures it exactly every few steps."""
    trainer, state = warmed_up(config)
    points = []
    while True:
        if state.step % EVERY == 0 or state.step == config.steps:
            points.append([state.step, round(gap(strategy_of(state.policy)), 4)])
        if state.step == config.steps:
            return points
        state, _, _ = trainer.step(state)


def draw(found: Runs) -> Drawing:
    arms = summary.by_label(found)
    figure, panels = new_figure((9, 3), "training step (a line for each seed)", ncols=3, sharey=True)
    titles = "first seat: short of the best response", "second seat: the same", "self-play: exploitability"
    for panel, arm, title in zip(panels, arms.values(), titles, strict=True):
        draw_seeds(panel, arm, "gap")
        panel.set_title(title, fontsize="medium")
    panels[0].set(ylabel="chips a hand", ylim=(0, None))
    return [before_and_after(arms, "gap", "Chips short of the best, before RL", digits=3)], figure
