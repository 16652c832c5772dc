"""How far back `fitted` let the rewards reach, for the report: in words, and as a grid of lags by steps."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from experiments.outputs.charts import Rows

COLUMNS = 60
"""A longer run is drawn as the means of this many stretches."""
NOTABLE = 0.25
"""The words name each lag whose weight is more than this above the least."""


def reaches(rows: Rows) -> list[dict[str, Any]]:
    """Describes each memory of `fitted` in a run's metrics. A game has one for each seat, and a mixture for each suite.

    Returns:
        For each: its `name`, the `words`, the `labels` of the lags, the first and last step of the `stretches`, and
            the `weights` [lag, stretch] as shares of the outcome's. The list is empty under any other credit.
    """
    keys = dict.fromkeys(key for row in rows for key in row)
    prefixes = [key.removesuffix("lag_0") for key in keys if re.fullmatch(r"credit/(.+/)?lag_0", key)]
    return [_reach([row for row in rows if row.get(f"{own}outcome")], own) for own in prefixes if f"{own}later" in keys]


def _reach(rows: Rows, prefix: str) -> dict[str, Any]:
    apart = sum(key.startswith(f"{prefix}lag_") for key in rows[-1])
    names, labels = [*(f"lag_{lag}" for lag in range(apart)), "later"], [*map(str, range(apart)), f"{apart}+"]
    # Lags beyond the episodes' length have never had a reward, and a weight that means nothing.
    used = max(1, *(int(row.get(f"{prefix}lags", len(names))) for row in rows))
    weights = np.array([[row[prefix + name] / row[f"{prefix}outcome"] for row in rows] for name in names[:used]])
    steps = np.array([row["step"] for row in rows])
    stretches = np.array_split(np.arange(len(rows)), min(len(rows), COLUMNS))
    return {
        "name": prefix.removeprefix("credit/").rstrip("/"),
        "words": _in_words(weights, labels[:used], steps),
        "labels": labels[:used],
        "stretches": [(int(steps[own[0]]), int(steps[own[-1]])) for own in stretches],
        "weights": np.transpose([weights[:, own].mean(1) for own in stretches]).tolist(),
    }


def _in_words(weights: np.ndarray, labels: Sequence[str], steps: np.ndarray) -> str:
    """Says what the weights [lag, step] were at the last step, and how often they were not all 1."""
    departed = steps[(weights != 1).any(0)]
    if not len(departed):
        why = "The run showed no safe way to shorten their reach"
        why = (
            why
            if len(labels) > 1
            else "There was nothing to choose, since no turn had more than one turn reward to weigh"
        )
        return f"At every step, the rewards reached all the turns before them, as under reward_to_go. {why}."
    often = f"It departed from reward_to_go in {len(departed)} of {len(steps)} steps, first at step {departed[0]}."
    if departed[-1] != steps[-1]:
        return f"At step {steps[-1]}, the rewards reached all the turns before them, which is unbiased. {often}"
    last = dict(zip(labels, weights[:, -1], strict=True))
    named = {label: weight for label, weight in last.items() if label != "0" and weight > min(last.values()) + NOTABLE}
    others = max((weight for label, weight in last.items() if label != "0" and label not in named), default=0)
    parts = [f"{last['0']:.0%} for its own turn", *(f"{own:.0%} at a lag of {label}" for label, own in named.items())]
    rest = f"at most {others:.0%} for any" if round(others, 2) else "nothing for any"
    return (
        f"At step {steps[-1]}, a turn reward counted {', '.join(parts)}, and {rest} {'other' if named else 'earlier'} "
        f"turn. Every turn also gets the outcome in full, and a turn whose own reward is equal throughout its group "
        f"gets the next one that is not. {often}"
    )
