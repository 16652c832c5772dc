"""Does `lab` learn as much from each episode under `sampling.staleness=2` as under 0?"""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from ml_collections import ConfigDict

from experiments.comparison import summary
from experiments.configs import lab
from experiments.studies.arms import at, curves_figure, train

SEEDS = 10
ARMS = {f"staleness_{limit}": {"sampling.staleness": limit} for limit in (0, 2)}
CURVES = ("reward", "exact_match")


def get_config() -> ConfigDict:
    config = lab.get_config()
    config.eval.update(every=0, sampled_tasks=0)
    return config


def run(config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
    return train(config, ARMS, workdir, seeds, [*CURVES, "lag/mean", "eval/exact_match"])


def draw(runs: Sequence[summary.Run]) -> tuple[list[str], Figure]:
    arms = summary.by_label(runs)
    scores = {
        label: (at(arm, "eval/exact_match"), summary.by_step(arm, "reward")[1].mean(1)) for label, arm in arms.items()
    }
    lines = [["Arm", "Held-out exact match", "Training reward, mean over steps", "Mean lag"]]
    for label, arm in arms.items():
        steps, lags = summary.by_step(arm, "lag/mean")
        lines.append(
            [label, *(summary.interval(score, 2) for score in scores[label]), f"{lags.mean() if steps else 0:.2f}"]
        )
    differences = (stale - fresh for fresh, stale in zip(*scores.values(), strict=True))
    lines.append(["difference", *(summary.interval(difference, 2) for difference in differences), ""])
    return [summary.markdown(lines)], curves_figure(arms, CURVES)
