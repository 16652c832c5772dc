"""The paper's comparison on `squad`, with a control that normalises the rewards apart but pays every turn alike."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from ml_collections import ConfigDict

from experiments import summary
from experiments.configs import squad
from studies.arms import at, train

SEEDS = 3
ARMS = {name: name for name in ("grpo_or", "grpo_mr", "grpo_separate", "mt_grpo")}
SCORES = ("tool_use", "retrieval_hit", "exact_match")


def get_config() -> ConfigDict:
    config = squad.get_config()
    config.steps = 8
    config.eval.update(tasks=128, sampled_tasks=0)
    return config


def run(config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
    return train(config, ARMS, workdir, seeds, [prefix + name for prefix in ("", "eval/") for name in SCORES])


def draw(runs: Sequence[summary.Run]) -> tuple[list[str], Figure]:
    arms = summary.by_label(runs)
    lines = [["Credit", "Tool use", "Retrieval hit", "Exact match", "By seed", "`mt_grpo`'s lead"]]
    for label, arm, place in [("before RL", arms["mt_grpo"], 0), *((*pair, -1) for pair in arms.items())]:
        scores = [at(arm, f"eval/{name}", place) for name in SCORES]
        lead = at(arms["mt_grpo"], "eval/exact_match") - scores[-1]
        cells = [*(summary.interval(score, 2) for score in scores), ", ".join(f"{x:.2f}" for x in scores[-1])]
        lines.append([label, *cells, "" if label == "mt_grpo" else summary.interval(lead, 2)])
    return [summary.markdown(lines)], summary.plot(arms, SCORES)
