"""Do two separate policies agree on a language?"""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from ml_collections import ConfigDict

from experiments.comparison import summary
from experiments.configs import signalling
from experiments.studies.arms import at, train

SEEDS = 10
ARMS: dict[str, dict] = {"two_policies": {}}
UNDERSTOOD = "seat/sender/reward"
"""The sender moves in every play, so its mean is over all of them."""


def get_config() -> ConfigDict:
    return signalling.get_config()


def run(config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
    return train(config, ARMS, workdir, seeds, [UNDERSTOOD, f"eval_sampled/{UNDERSTOOD}"])


def draw(runs: Sequence[summary.Run]) -> tuple[list[str], Figure]:
    lines = [["Share understood", "By seed", "Seeds at 0.9 or more"]]
    for label, place in (("before RL", 0), ("two_policies", -1)):
        scores = at(runs, f"eval_sampled/{UNDERSTOOD}", place)
        lines.append([label, " ".join(f"{score:.2f}" for score in scores), f"{sum(scores >= 0.9)} of {len(runs)}"])
    figure = Figure(figsize=(8, 3), layout="constrained")
    panel = figure.subplots()
    steps, curves = summary.by_step(runs, UNDERSTOOD)
    panel.plot(steps, curves.T, color=summary.COLOURS[0], alpha=0.5, linewidth=1)
    panel.set_yticks([0, 1 / 3, 2 / 3, 1], ["0", "chance", "2/3", "1"])
    panel.set(xlabel="training step (a line for each seed)", ylabel="share understood")
    summary.tidy(panel)
    return [summary.markdown(lines)], figure
