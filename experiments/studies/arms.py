"""What the studies share: training their arms, and reading off the end."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from experiments.compare import Arm, compare
from experiments.comparison import summary
from rl import load_metrics
from rl.credit import Group, mt_grpo


def train(config: ConfigDict, arms: Mapping[str, Arm], workdir: Path, seeds: int, keys: Sequence[str]) -> list[dict]:
    """Runs a comparison. Returns each run's curves of `keys`, and the tokens that its RL steps sampled."""
    compare(config, arms, workdir, seeds)
    runs: list[dict[str, Any]] = []
    for seed in range(config.seed, config.seed + seeds):
        for label in arms:
            rows = [row for row in load_metrics(workdir / f"seed-{seed}" / label) if row["step"] <= config.steps]
            sampled = int(sum(row.get("tokens/decode", 0) for row in rows))
            runs.append({"label": label, "seed": seed, "sampled": sampled, "curves": summary.curves(rows, keys)})
    return runs


def paying(*names: str) -> Callable[[Group], jax.Array]:
    """`mt_grpo` on the named rewards alone. Arms that differ in this way share an environment, and so a warm-up."""
    return partial(_paying, names=names)


def _paying(group: Group, names: Sequence[str]) -> jax.Array:
    def named(rewards: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        return {name: paid for name, paid in rewards.items() if name in names}

    return mt_grpo()(
        group.replace(turn_rewards=named(group.turn_rewards), outcome_rewards=named(group.outcome_rewards))
    )


def at(arm: Sequence[summary.Run], key: str, place: int = -1) -> np.ndarray:
    """Each seed's last value of a metric, or with `place=0` its first."""
    return summary.by_step(arm, key)[1][:, place]


def curves_figure(arms: summary.Arms, names: Sequence[str]) -> Figure:
    """A panel for each training metric."""
    figure = Figure(figsize=(max(2.75 * len(names), 8), 3), layout="constrained")
    for panel, name in zip(figure.subplots(1, len(names)), names, strict=True):
        summary.draw_curves(panel, arms, name, band=0.08)
        panel.set_title(name)
    summary.add_legend(figure, arms)
    figure.supxlabel("training step (lines: mean over seeds; bands: lowest to highest seed)", fontsize="medium")
    return figure
