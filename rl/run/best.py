"""The step with the best held-out score.

The keys of `eval` may change, so only evaluations of one measure and one number of tasks are compared.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from etils import epath

from rl.run import later_evaluations
from rl.run.metrics import kind, measure_of
from rl.run.workdir import load_metrics

Row = Mapping[str, Any]


def best_step(evaluations: Sequence[Row], among: Collection[int]) -> int | None:
    """Of some steps, the one with the most success in evaluations like the last. A tie goes to the later."""
    return _best(_scores(evaluations, like=evaluations[-1]), among) if evaluations else None


def best_checkpoint(workdir: epath.Path, saved: Collection[int]) -> int | None:
    """`best_step` for a stored run. Later evaluations count if they are like its own, or cover every checkpoint."""
    own = [row for row in load_metrics(workdir) if kind(row) == "eval"]
    later = [row for folder in later_evaluations.comparable(workdir) for row in load_metrics(folder)]
    if later and (scores := _scores(later, like=later[-1])).keys() >= set(saved):
        return _best(scores, saved)
    return _best(_scores([*own, *later], like=own[-1]), saved) if own else None


def _scores(evaluations: Sequence[Row], like: Row) -> dict[int, float]:
    """By step, the success in the evaluations that are like one. It is the greedy one, if there is one."""
    prefix = "eval/" if "eval/tasks" in like else "eval_sampled/"

    def design(row: Row) -> tuple[str, int | None]:
        return measure_of(row), row.get(f"{prefix}tasks")

    scores = {row["step"]: row.get(prefix + measure_of(row)) for row in evaluations if design(row) == design(like)}
    return {step: score for step, score in scores.items() if score is not None and math.isfinite(score)}


def _best(scores: Mapping[int, float], among: Collection[int]) -> int | None:
    return max(scores.keys() & set(among), key=lambda step: (scores[step], step), default=None)
