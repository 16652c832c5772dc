"""The paper's comparison on `squad`: does `mt_grpo` answer more held-out questions than credit by whole episodes?

The measure is greedy exact match after the last step, as a difference from `mt_grpo` that is paired by seed. A second
measure is the mean exact match of the training episodes, which also shows which arm learns sooner. `grpo_separate` is
the control: it normalises the rewards apart, as `mt_grpo` does, but pays every turn alike.
"""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from ml_collections import ConfigDict

from experiments import summary
from experiments.configs import squad
from experiments.studies.arms import at, curves_figure, train

SEEDS = 3
ARMS = {name: name for name in ("grpo_or", "grpo_mr", "grpo_separate", "mt_grpo")}
SCORES = ("tool_use", "retrieval_hit", "exact_match")
CURVES = (*SCORES, "end/turns")


def get_config() -> ConfigDict:
    config = squad.get_config()
    config.steps = 16
    config.eval.update(tasks=128, sampled_tasks=0)
    return config


def run(config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
    return train(config, ARMS, workdir, seeds, [prefix + name for prefix in ("", "eval/") for name in CURVES])


def draw(runs: Sequence[summary.Run]) -> tuple[list[str], Figure]:
    arms = summary.by_label(runs)
    lines = [["Credit", "Tool use", "Retrieval hit", "Exact match", "By seed", "Over `grpo_or`"]]
    for label, arm, place in [("before RL", arms["grpo_or"], 0), *((*pair, -1) for pair in arms.items())]:
        scores = [at(arm, f"eval/{name}", place) for name in SCORES]
        lead = summary.interval(scores[-1] - at(arms["grpo_or"], "eval/exact_match"), 2)
        cells = [*(summary.interval(score, 2) for score in scores), " ".join(f"{x:.2f}" for x in scores[-1])]
        lines.append([label, *cells, "" if arm is arms["grpo_or"] else lead])
    return [summary.markdown(lines)], curves_figure(arms, CURVES)
