"""The one protocol for comparing credits on a pretrained model.

- The arms, the measure, any target and the seeds are written down before the first run, and cannot change after it.
- The arms differ in their credit alone, so all have one step limit and one ceiling on the learning rate.
- Each seed has a warm-up of its own, from which all its arms start. They then get the same tasks in the same order.
- Every run is scored on the same held-out tasks.

A study resumes from its last checkpoint. Several processes that are given one workdir share out the runs.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock
import numpy as np
from matplotlib.axes import Axes
from ml_collections import ConfigDict

from experiments.comparison import summary, trials
from experiments.studies.arms import kept
from experiments.studies.drawing import Runs, at, by_seed
from rl import load_metrics
from rl.storage.workdir import locate


@dataclass(frozen=True)
class Protocol:
    """What a study fixes beforehand.

    Attributes:
        arms: By label, each arm's credit. With None the arm names none, and gets the default.
        measure: The held-out metric that the claim is about.
        target: The score to which the episodes are counted, if the claim is about those.
        curves: Further metrics to store.
    """

    arms: Mapping[str, str | None]
    measure: str
    target: float | None = None
    curves: Sequence[str] = ()

    def run(self, config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
        """Trains every arm with `seeds` seeds from `config.seed` on, and returns a record of each run.

        It raises a ValueError if the workdir was begun with other arms, seeds or config, or another measure or target.
        """
        numbers = list(range(config.seed, config.seed + seeds))
        plan = {"arms": dict(self.arms), "measure": self.measure, "target": self.target, "seeds": numbers}
        workdir.mkdir(parents=True, exist_ok=True)
        if (written := kept(workdir / "plan.json", dict, plan)) != plan:
            raise ValueError(f"{workdir} was begun with the plan {written}, and not {plan}. Choose a new --workdir.")

        def trial(label: str, keys: Mapping[str, object], seed: int) -> trials.Trial:
            return trials.plan(config, label, keys, seed, locate(workdir))

        keys = {label: {} if credit is None else {"credit": credit} for label, credit in self.arms.items()}
        planned = {seed: [trial(label, own, seed) for label, own in keys.items()] for seed in numbers}
        for waits in (False, True):  # First the seeds that no other process has, and then whatever is left of theirs.
            for seed, runs in planned.items():
                with (
                    contextlib.suppress(filelock.Timeout),
                    filelock.FileLock(workdir / f".{seed}.lock", blocking=waits),
                ):
                    for one in runs:
                        trials.check(one)
                        if not one.is_finished():
                            trials.finish(one, trial("warmup", {"steps": 0}, seed))
        return [self._record(one) for runs in planned.values() for one in runs]

    def _record(self, trial: trials.Trial) -> dict:
        batch = trial.settings.batch
        return {
            "label": trial.label,
            "seed": trial.settings.seed,
            "batch": batch.tasks * batch.group,
            "sampled": trials.figures(trial)["tokens"],
            "curves": summary.curves(load_metrics(trial.path), [self.measure, *self.curves]),
        }

    def episodes_needed(self, run: summary.Run) -> tuple[float, bool]:
        """Returns the episodes at which a run's measure first reached the target, and whether it ever did.

        The crossing is interpolated between two evaluations. A run that never gets there counts with all its episodes.
        One whose warm-up was already enough counts with one step's, so that its arms are tied.
        """
        assert self.target is not None
        steps, scores = np.transpose(run["curves"][self.measure])
        if scores[0] >= self.target:
            return run["batch"], True
        if not (reached := np.flatnonzero(scores >= self.target)).size:
            return steps[-1] * run["batch"], False
        around = slice(reached[0] - 1, reached[0] + 1)
        return float(np.interp(self.target, scores[around], steps[around])) * run["batch"], True

    def table(self, runs: Runs) -> str:
        """Tabulates each arm's last score and any episodes needed, and how the first arm compares, paired by seed."""
        arms = summary.by_label(runs)
        first, *_ = arms
        columns = {label: dict(self._cells(arm, arms[first], first)) for label, arm in arms.items()}
        headings = list(columns[first])
        before = ["before RL", summary.interval(at(arms[first], self.measure, 0)), *[""] * (len(headings) - 1)]
        return summary.markdown(
            [["Credit", *headings], before, *([label, *own.values()] for label, own in columns.items())]
        )

    def _cells(self, arm: Runs, first: Runs, name: str) -> Iterator[tuple[str, str]]:
        """Yields the heading and the text of each cell in an arm's row. `first` is the arm that is called `name`."""
        scores = at(arm, self.measure)
        yield "Last score", summary.interval(scores)
        yield "By seed", by_seed(scores)
        lead = summary.bounds(at(first, self.measure) - scores)
        yield f"Lead of {name}", "" if arm is first else "{:+.3f} ({:+.3f} to {:+.3f})".format(*lead)
        if self.target is not None:
            (needed, is_solved), (others, _) = (np.transpose(list(map(self.episodes_needed, a))) for a in (arm, first))
            unsolved = f", {np.sum(is_solved == 0)} never" if not is_solved.all() else ""
            yield f"Episodes to {self.target:g}", f"{np.exp(np.log(needed).mean()):.0f}{unsolved}"
            ratio = np.exp(summary.bounds(np.log(others / needed)))
            yield f"Share that {name} needs", "" if arm is first else "{:.2f} ({:.2f} to {:.2f})".format(*ratio)

    def plot(self, panel: Axes, runs: Runs) -> None:
        """Draws the measure against the episodes: each arm's mean as a thick line, and its seeds as thin ones."""
        if self.target is not None:
            panel.axhline(self.target, color="grey", linestyle="--", linewidth=1)
        for (label, arm), colour, marker in zip(summary.by_label(runs).items(), summary.COLOURS, "os^D", strict=False):
            steps, scores = summary.by_step(arm, self.measure)
            episodes = np.multiply(steps, arm[0]["batch"])
            panel.plot(episodes, scores.T, color=colour, alpha=0.25, linewidth=0.8)
            panel.plot(episodes, scores.mean(0), color=colour, marker=marker, markersize=4, linewidth=2.2, label=label)
        panel.legend(loc="lower right", frameon=False)
