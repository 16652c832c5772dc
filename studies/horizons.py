"""Which credit trains best in `lab`, at two horizons, and does an audit before training say so?"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict
from scipy import stats

from experiments import runs, summary
from experiments.configs import lab
from rl.audit import audit
from rl.workdir import locate, replace
from sampling import Forks
from studies.arms import at, train

SEEDS = 5
HOPS = (3, 6)
PLAIN = ("grpo_or", "grpo_mr", "grpo_separate", "mt_grpo", "reward_to_go", "gigpo")
TREE, PROBES = Forks(tree=2, depth=2), Forks(values=1)
ARMS: Mapping[str, Any] = {
    **{name: name for name in PLAIN},
    # Smaller groups pay for the forks.
    "tree_mt_grpo": {"credit": "tree_mt_grpo", "forks.tree": TREE.tree, "forks.depth": TREE.depth, "batch.group": 2},
    "fork_values": {"credit": "fork_values", "forks.values": PROBES.values, "batch.group": 2},
}


def get_config() -> ConfigDict:
    config = lab.get_config()
    config.eval.update(every=20, sampled_tasks=0)
    return config


def run(config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
    found = []
    for hops in HOPS:
        config.data.hops, path = hops, workdir / f"hops-{hops}"
        for one in train(config, ARMS, path, seeds, ["exact_match", "eval/exact_match"]):
            found.append({"hops": hops, **one, **_audited(config, path, one["seed"])[one["label"]]})
    return found


def _audited(config: ConfigDict, workdir: Path, seed: int) -> dict[str, dict[str, float]]:
    """Each credit's scores on the policy from which a seed's arms start."""
    stored = locate(workdir / f"seed-{seed}" / "audit.json")
    if not stored.exists():
        trainer, state = runs.load(ConfigDict({**config.to_dict(), "seed": seed}), stored.with_name("warmup"))
        env, tasks, scores = trainer.suite.env, trainer.suite.train[:16], {}
        for credits, group, forks in (([*PLAIN, "fork_values"], 8, PROBES), (["tree_mt_grpo"], 2, TREE)):
            report = audit(state.policy, env, tasks, credits, group=group, seed=seed, forks=forks)
            for name in credits:
                figures = report.correlation[name], report.sign_agreement[name], report.ceiling
                names = "correlation", "sign_agreement", "ceiling"
                scores[name] = {key: round(figure.value, 4) for key, figure in zip(names, figures, strict=True)}
        replace(stored, json.dumps(scores).encode())
    return json.loads(stored.read_bytes())


def draw(found: Sequence[summary.Run]) -> tuple[list[str], Figure]:
    figure, tables = Figure(figsize=(9, 6.4), layout="constrained"), []
    for hops, (curves, points) in zip(HOPS, figure.subplots(len(HOPS), 2, sharey=True), strict=True):
        arms = summary.by_label(run for run in found if run["hops"] == hops)
        final = np.array([at(arm, "eval/exact_match") for arm in arms.values()])
        sampled, correlation, sign = (
            np.array([[run[key] for run in arm] for arm in arms.values()])
            for key in ("sampled", "correlation", "sign_agreement")
        )
        base = list(arms).index("mt_grpo")
        lines = [[f"{hops} hops", "Exact match", "Minus `mt_grpo`", "Tokens", "Correlation", "Sign agreement"]]
        for n, label in enumerate(arms):
            cells = [summary.interval(x[n], 2) for x in (final, final - final[base], correlation, sign)]
            lines.append([label, cells[0], cells[1] * (n != base), f"{sampled[n].mean() / 1000:.0f}k", *cells[2:]])
            points.plot(correlation[n], final[n], ".", color=summary.COLOURS[n], alpha=0.4)
            points.plot(correlation[n].mean(), final[n].mean(), "o", color=summary.COLOURS[n], markersize=9)
        ranks = (stats.spearmanr(score.mean(1), final.mean(1)).statistic for score in (correlation, sign))
        lines.append(["Rank correlation with exact match", "", "", "", *(f"{rank:.2f}" for rank in ranks)])
        tables.append(summary.markdown(lines))
        summary.draw_curves(curves, arms, "exact_match", band=0)
        curves.set(xlabel="step", ylabel=f"{hops} hops: exact match", title="training, mean over seeds")
        points.set(xlabel="audit's correlation before training", title="held out, at the end (small dots: seeds)")
        points.grid(alpha=0.25)
        points.spines[["top", "right"]].set_visible(False)
    summary.add_legend(figure, arms)
    return tables, figure
