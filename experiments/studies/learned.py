"""Does `lab` train as well on a learned turn reward as on the true one, and does a weak one raise the warning?"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from experiments import reward_model
from experiments.compare import changed
from experiments.comparison import summary
from experiments.configs import lab
from experiments.studies.arms import at, train
from rl import load_metrics
from rl.run.alarms import WINDOW
from rl.run.divergence import Divergences
from rl.run.metrics import kind

SEEDS = 10
REWARD = "evidence_found"
FITTING = {"batch.group": 4, "optimizer.learning_rate": 3e-3, "optimizer.schedule": "linear"}
FITTING_STEPS = {"learned": 400, "weak": 5}
ARMS = ("true", *FITTING_STEPS)
PAID, TRUTH = f"rewards/{REWARD}", f"true/{REWARD}"
CURVES = (PAID, TRUTH, "reward", "exact_match", "eval/exact_match")


def get_config() -> ConfigDict:
    config = lab.get_config()
    config.steps = 60
    config.eval.update(every=0, sampled_tasks=0)
    config.log.episodes_every = 1
    return config


def run(config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
    """A seed's reward models start from its warm-up, and learn from the episodes of its run on the true reward."""
    found = train(config, {"true": {}}, workdir / "true", seeds, CURVES)
    for one in found:
        one["curves"][TRUTH] = one["curves"]["reward"]
    for seed in range(config.seed, config.seed + seeds):
        first = workdir / "true" / f"seed-{seed}"
        warmed = changed(config, {"seed": seed, "model.init": str(first / "warmup"), "warmup.steps": 0})
        for label, steps in FITTING_STEPS.items():
            model, path = workdir / f"{label}-model-{seed}", workdir / f"{label}-{seed}"
            if not (model / "results.json").exists():
                reward_model.train(changed(warmed, FITTING | {"steps": steps}), first / "true", model, label=REWARD)
            paid = changed(warmed, {f"reward_models.{REWARD}": str(model), "log.episodes_every": 0})
            (one,) = train(paid, {label: {}}, path, 1, CURVES)
            auc = json.loads((model / "results.json").read_bytes())["test"]["auc"]
            found.append(one | {"auc": round(auc, 4), "warned": _first_warning(path / f"seed-{seed}" / label)})
    return found


def _first_warning(workdir: Path) -> int | None:
    """The step at which a run first warned that its reward was being exploited."""
    watcher = Divergences(WINDOW)
    for row in (row for row in load_metrics(workdir) if kind(row) == "train"):
        watcher.add(row)
        if watcher.warnings():
            return row["step"]
    return None


def draw(runs: Sequence[summary.Run]) -> tuple[list[str], Figure]:
    arms = summary.by_label(runs)
    scores = {label: at(arm, "eval/exact_match") for label, arm in arms.items()}
    earned = {label: summary.by_step(arm, TRUTH)[1].mean(1) for label, arm in arms.items()}
    lines = [["Turn reward", "Test AUC", "Exact match", "Difference", "True reward", "Difference", "Warned"]]
    for label, arm in arms.items():
        cells = []
        for measure in (scores, earned):
            lead = summary.interval(measure[label] - measure["true"], 2)
            cells += [summary.interval(measure[label], 2), "" if label == "true" else lead]
        if label == "true":
            lines.append([label, "", *cells, ""])
        else:
            auc = summary.interval(np.array([run["auc"] for run in arm]), 2)
            lines.append([label, auc, *cells, f"{sum(run['warned'] is not None for run in arm)} of {len(arm)}"])

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    titles = {PAID: "turn reward, as paid", TRUTH: "true reward", "exact_match": "exact match"}
    for panel, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        summary.draw_curves(panel, arms, key, band=0.08)
        panel.set_title(title)
    summary.add_legend(figure, arms)
    figure.supxlabel("training step (lines: mean over seeds; bands: lowest to highest seed)", fontsize="medium")
    return [summary.markdown(lines)], figure
