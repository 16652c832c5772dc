"""How much do two policies cooperate in the prisoner's dilemma, as their rewards go from selfish to shared?"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from experiments.comparison import summary
from experiments.configs import dilemma
from experiments.studies.arms import at, train

SEEDS = 5
SHARING = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)
ARMS = {f"sharing_{share}": {"data.sharing": share} for share in SHARING}
COOPERATION = "eval_sampled/cooperation"


def get_config() -> ConfigDict:
    return dilemma.get_config()


def run(config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
    return train(config, ARMS, workdir, seeds, [COOPERATION])


def draw(runs: Sequence[summary.Run]) -> tuple[list[str], Figure]:
    arms = summary.by_label(runs)
    lines = [["Arm", "Cooperation before RL", "After", "By seed"]]
    for label, arm in arms.items():
        before, after = at(arm, COOPERATION, 0), at(arm, COOPERATION)
        by_seed = " ".join(f"{share:.2f}" for share in after)
        lines.append([label, summary.interval(before, 2), summary.interval(after, 2), by_seed])
    figure = Figure(figsize=(8, 3), layout="constrained")
    panel = figure.subplots()
    shares = np.array([at(arm, COOPERATION) for arm in arms.values()])
    panel.axvspan(0.2, 0.4, color="grey", alpha=0.12, linewidth=0)
    panel.plot(SHARING, shares, "o", color=summary.COLOURS[0], alpha=0.35)
    panel.plot(SHARING, shares.mean(1), color=summary.COLOURS[0])
    panel.set(xlabel="data.sharing (dots: seeds; grey: the best move of a round depends on the other's)")
    panel.set(ylabel="share of moves that cooperate")
    summary.tidy(panel)
    return [summary.markdown(lines)], figure
