"""Does `mt_ppo` learn `lab` with groups of 8 and of 1, and how much of the return does its critic explain?"""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from ml_collections import ConfigDict

from experiments.comparison import summary
from experiments.configs import lab
from experiments.studies.arms import at, curves_figure, train

SEEDS = 3
LAST_STEPS = 20
ARMS: dict[str, dict] = {
    "groups_of_8": {"credit": "mt_ppo"},
    "groups_of_1": {"credit": "mt_ppo", "batch.tasks": 64, "batch.group": 1},
}
CURVES = ("reward", "critic/explained_variance")


def get_config() -> ConfigDict:
    config = lab.get_config()
    config.steps = 120
    config.critic.update(level="turn", learning_rate=3e-3, updates=4)
    config.eval.update(every=0, sampled_tasks=0)
    return config


def run(config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
    return train(config, ARMS, workdir, seeds, [*CURVES, "eval/exact_match"])


def draw(runs: Sequence[summary.Run]) -> tuple[list[str], Figure]:
    arms = summary.by_label(runs)
    lines = [["`mt_ppo` with", "Exact match before RL", "After", f"Explained variance, last {LAST_STEPS} steps"]]
    for label, arm in arms.items():
        explained = summary.by_step(arm, "critic/explained_variance")[1][:, -LAST_STEPS:].mean(1)
        columns = at(arm, "eval/exact_match", 0), at(arm, "eval/exact_match"), explained
        lines.append([label, *(" ".join(f"{value:.2f}" for value in column) for column in columns)])
    return [summary.markdown(lines)], curves_figure(arms, CURVES)
