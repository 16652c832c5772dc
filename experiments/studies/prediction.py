"""Does an audit before training rank the credits as training does?

The measure is Spearman's correlation, within a task, between an audit's scores and how few episodes the credits needed
in `horizons` and `dials`. It is averaged over the audits of a task, and its interval is over the held-out tasks. The
aim is 0.7, for under a tenth of the time that training the same credits took. `mt_ppo` is left out, since its critic
knows nothing before training.
"""

import dataclasses
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict
from scipy import stats

from experiments import runs, summary
from experiments.studies import dials, horizons, races
from rl.audit import audit
from rl.run.workdir import locate, replace

SEEDS = 3
ARMS = {label: keys["credit"] for label, keys in races.CREDITS.items() if label != "mt_ppo"}
TASKS = horizons.TASKS | {name: own for name, own in dials.TASKS.items() if own not in horizons.TASKS.values()}
DEVELOPMENT = ("4 turns", "16 turns", "2 turns late")
"""The tasks on which the audit's size was chosen. The others are held out."""
SIZES: Mapping[str, Mapping[str, int]] = {
    "gradient": {"tasks": 64, "continuations": 0},
    "turns": {"tasks": 8, "continuations": 8},
}
SCORES = {"signal": "gradient", "correlation": "turns", "sign_agreement": "turns"}
"""Each score, and the audit that gives it."""


def get_config() -> ConfigDict:
    return races.get_config()


def run(config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
    track, found = races.Races(config, workdir.with_name("races")), []
    for name, own in TASKS.items():
        study = horizons if name in horizons.TASKS else dials
        trained = summary.by_label(track.of_every_credit(own, study.SEEDS))
        for seed in range(config.seed, config.seed + seeds):
            if not (stored := locate(workdir / f"{name}-{seed}.json")).exists():
                replace(stored, json.dumps(_audited(track, own, seed)).encode())
            for label, scores in json.loads(stored.read_bytes()).items():
                needed = round(races.geometric(races.log_episodes(trained[label]))[0], 1)
                seconds = round(sum(run["seconds"] for run in trained[label]), 1)
                found.append(
                    {"label": label, "seed": seed, "dials": own, "episodes": needed, "seconds": seconds} | scores
                )
    return found


def _audited(track: races.Races, own: Mapping[str, Any], seed: int) -> dict[str, dict[str, float]]:
    """Each credit's scores on a seed's first policy, and its share of the CPU seconds that each audit took."""
    wide = {"seed": seed, "sampling.slots": 64, "sampling.rows": 64, "sampling.prefill_tokens": 256}
    trainer, state = runs.load(config := track.config(own, wide))
    warmed = jax.tree.map(jnp.array, track.start(seed, None).policy.params)
    policy, suite = dataclasses.replace(state.policy, params=warmed), trainer.suite
    found: dict[str, dict[str, float]] = {label: {} for label in ARMS}
    for kind, size in SIZES.items():
        options = {"group": config.batch.group, "batch": config.batch.tasks, "continuations": size["continuations"]}
        tasks = suite.train[seed * size["tasks"] :][: size["tasks"]]
        began = time.process_time()
        report = audit(policy, suite.env, tasks, ARMS, seed=seed, **options)
        seconds = time.process_time() - began
        for label in ARMS:
            found[label][f"{kind}_seconds"] = round(seconds / len(ARMS), 2)
            for score in (score for score, source in SCORES.items() if source == kind):
                found[label][score] = round(getattr(report, score)[label].value, 4)
    return found


def draw(found: Sequence[summary.Run]) -> tuple[list[str], Figure]:
    tasks = races.by_task(found, TASKS)
    ranks = {name: [_rank_correlation(some, score) for score in SCORES] for name, some in tasks.items()}
    held_out = [name for name in tasks if name not in DEVELOPMENT]
    lines = [["Rank correlation", *(f"`{score}`" for score in SCORES)]]
    for name in (*DEVELOPMENT, *held_out):
        lines.append([name + " (development)" * (name in DEVELOPMENT), *(f"{rank:.2f}" for rank in ranks[name])])
    by_score = np.transpose([ranks[name] for name in held_out])
    lines.append(["**Held-out tasks**", *(summary.interval(values, 2) for values in by_score)])
    held = [run for name in held_out for run in tasks[name]]
    shares = (
        sum(run[f"{kind}_seconds"] for run in held) / sum(run["seconds"] for run in held) for kind in SCORES.values()
    )
    lines.append(["Cost, as a share of training", *(f"{share:.2f}" for share in shares)])

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for panel, score in zip(figure.subplots(1, len(SCORES), sharey=True), SCORES, strict=True):
        arms = summary.by_label(run for run in held if run["seed"] == held[0]["seed"])
        for arm, colour in zip(
            arms.values(), np.delete(summary.COLOURS, list(races.CREDITS).index("mt_ppo")), strict=True
        ):
            panel.plot([run[score] for run in arm], [run["episodes"] for run in arm], "o", color=colour, markersize=5)
        panel.set(xlabel=score, yscale="log")
        summary.tidy(panel)
    figure.axes[0].set_ylabel("episodes needed")
    summary.add_legend(figure, arms)
    return [summary.markdown(lines)], figure


def _rank_correlation(task: Sequence[summary.Run], score: str) -> float:
    """The mean over a task's audits. One that gives no ranking counts as 0."""
    ranks = []
    for seed in sorted({run["seed"] for run in task}):
        scores, needed = np.transpose([(run[score], run["episodes"]) for run in task if run["seed"] == seed])
        has_ranking = np.ptp(scores) > 0 and np.ptp(needed) > 0
        ranks.append(stats.spearmanr(scores, -needed).statistic if has_ranking else 0.0)
    return float(np.mean(ranks))
