"""The step with the best held-out score."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rl.run.metrics import kind, measure_of


def best_step(rows: Sequence[Mapping[str, Any]], among: Collection[int]) -> int | None:
    """Of some steps, the one whose evaluation had the most success, greedy if there is one. The later of two wins.

    The keys of `eval` may change in a run, so only scores of the last evaluation's measure and size are compared.
    """
    evaluations = [row for row in rows if kind(row) == "eval"]
    if not evaluations:
        return None
    last = evaluations[-1]
    prefix = "eval/" if "eval/tasks" in last else "eval_sampled/"
    measure, tasks = measure_of(last), last.get(f"{prefix}tasks")
    comparable = (row for row in evaluations if (measure_of(row), row.get(f"{prefix}tasks")) == (measure, tasks))
    scores = [(row.get(prefix + measure), row["step"]) for row in comparable if row["step"] in among]
    ranked = sorted((score, step) for score, step in scores if score is not None and math.isfinite(score))
    return ranked[-1][1] if ranked else None
