"""The paper's comparison on `squad`: does `mt_grpo` answer more held-out questions than credit by whole episodes?

The measure is greedy exact match after the last step, as a difference from `mt_grpo` that is paired by seed. A second
measure is the mean exact match of the training episodes, which also shows which arm learns sooner. `grpo_separate` is
the control: it normalises the rewards apart, as `mt_grpo` does, but pays every turn alike.
"""

import numpy as np
from ml_collections import ConfigDict

from experiments.comparison import summary
from experiments.configs import squad
from experiments.studies.drawing import Drawing, Runs, at, by_seed, curves_figure, mean_over_steps
from experiments.studies.protocol import Protocol

SEEDS = 5
ARMS = {name: name for name in ("grpo_or", "grpo_mr", "grpo_separate", "mt_grpo")}
SCORES = ("tool_use", "retrieval_hit", "squad_match")
CURVES = (*SCORES, "end/turns")
PROTOCOL = Protocol(ARMS, "eval/squad_match", curves=[prefix + name for prefix in ("", "eval/") for name in CURVES])


def get_config() -> ConfigDict:
    """Returns the config `squad`, with 16 steps and a greedy evaluation."""
    config = squad.get_config()
    config.steps = 16
    config.eval.update(tasks=128, sampled_tasks=0)
    return config


run = PROTOCOL.run


def draw(runs: Runs) -> Drawing:
    """Tabulates each credit's held-out scores and the lead of `mt_grpo`, and plots the training curves."""
    arms = summary.by_label(runs)
    return [_held_out(arms), _leads(arms)], curves_figure(arms, CURVES)


def _held_out(arms: summary.Arms) -> str:
    lines = [["Credit", "Tool use", "Retrieval hit", "Exact match", "By seed"]]
    for label, arm, place in [("before RL", arms["mt_grpo"], 0), *((*pair, -1) for pair in arms.items())]:
        scores = [at(arm, f"eval/{name}", place) for name in SCORES]
        lines.append([label, *(summary.interval(score, 2) for score in scores), by_seed(scores[-1])])
    return summary.markdown(lines)


def _leads(arms: summary.Arms) -> str:
    lines = [["Lead of `mt_grpo` over", "Held-out exact match", "Training exact match", "Sampled tokens, ratio"]]
    tokens = {label: sum(run["sampled"] for run in arm) for label, arm in arms.items()}
    for label, arm in arms.items():
        if label != "mt_grpo":
            leads = _measures(arms["mt_grpo"]) - _measures(arm)
            lines.append([label, *map(summary.interval, leads), f"{tokens['mt_grpo'] / tokens[label]:.2f}"])
    return summary.markdown(lines)


def _measures(arm: Runs) -> np.ndarray:
    """Returns each seed's last held-out exact match and its mean in training, as [2, seeds]."""
    return np.array([at(arm, "eval/squad_match"), mean_over_steps(arm, "squad_match")])
