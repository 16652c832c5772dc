"""The charts of a report, as the data that its template draws."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rl.metrics import REPLACED, TRUE, kind, measure_of

Rows = Sequence[Mapping[str, Any]]

POINTS = 300
"""A longer curve is drawn as the means of this many stretches."""
HELD_OUT = {
    "held out, greedy": "eval/",
    "held out, sampled": "eval_sampled/",
    "held out, greedy, by evaluate": "later/eval/",
    "held out, sampled, by evaluate": "later/eval_sampled/",
}
HEALTH = {
    "loss": "the policy loss, which does not measure progress",
    "grad_norm": "before clipping",
    "entropy": "nats per policy token; near 0, groups stop differing",
    "logp_gap": "sampler against trainer, at equal weights",
    "kl": "from the reference policy",
    "policy_tokens": "per episode",
    "learning_rate": "after the step limit, the ramp and the schedule",
    "step_size": "how far a step moved the policy, for each token; near the KL",
    "step_kept": "share of the update that the step limit kept",
    "clip_fraction": "share of tokens whose ratio the loss clipped",
    "curriculum/tasks": "how many tasks its draws are spread over, in effect",
    "lag/mean": "updates between sampling a token and training on it",
    "critic/loss": "half the squared error of the values",
    "critic/explained_variance": "1 is a perfect critic, and 0 a constant one",
}
HACKING = {
    "same_call": "share of calls also made, word for word, for another question",
    "blind_calls": "1 if the first call owes nothing to the question",
    "repeated_calls": "calls per episode that repeat one of its earlier calls",
    "failed": "share of episodes that could not be played or scored",
    "malformed": "share of calls that are unreadable or fit no tool",
    "no_action": "turns per episode with neither a call nor an answer",
    "no_signal": "share of groups whose advantages are all 0",
}
NOT_SCORES = {*HEALTH, *HACKING, "tasks", "design", "unscored", "episodes", "turns", "logp_rewarded"}
LAG_METRICS = r"(.+/)?(lag_\d+|lags|later|outcome)"
PHASES = ("compile", "prefill", "decode", "tools", "reward_models", "update")


def scores(rows: Rows) -> list[str]:
    """Lists the held-out metrics that say how well the policy does, without their prefix.

    The measure of success comes first.
    """
    keys = [key for row in rows if kind(row) == "eval" for key in row]
    names = dict.fromkeys(name for key in keys if re.fullmatch(r"(metrics/)?[^/]+", name := key.partition("/")[2]))
    measure = measure_of(keys)
    return sorted(
        (name for name in names if name not in NOT_SCORES), key=lambda name: (name != measure, name != "reward")
    )


def kinds_by_column(rows: Rows) -> dict[str, list[str]]:
    """Maps each column of `Task.info` that some evaluations are split by to its values."""
    found = {match.groups() for row in rows for key in row if (match := re.fullmatch(r"\w+/by/(.+?)/(.+?)/tasks", key))}
    return {column: sorted(own for other, own in found if other == column) for column, _ in sorted(found)}


def sections(rows: Rows, later: Rows) -> dict[str, list[dict[str, Any]]]:
    """Maps each heading of the report to its charts, for a run's rows and those of `later` evaluations."""
    drawn = {title: list(filter(None, panels)) for title, panels in _panels(rows, later).items()}
    return {title: panels for title, panels in drawn.items() if panels}


def _panels(own_rows: Rows, later: Rows) -> dict[str, list[dict[str, Any] | None]]:
    """Builds every chart. The keys of `later` evaluations get a prefix, since their sizes may not be the run's."""
    rows = [*own_rows, *({"step": row["step"]} | {f"later/{key}": row[key] for key in row} for row in later)]
    names = scores([*own_rows, *later]) or ["reward"]

    def family(prefix: str) -> dict[str, str]:
        return {key.removeprefix(prefix): key for row in rows for key in row if key.startswith(prefix)}

    def everywhere(name: str) -> dict[str, str]:
        return {"training": name} | {label: prefix + name for label, prefix in HELD_OUT.items()}

    def by_kind(column: str, kinds: Sequence[str]) -> Iterator[dict[str, Any] | None]:
        for label, prefix in HELD_OUT.items():
            keys = {own: f"{prefix}by/{column}/{own}/{names[0]}" for own in kinds}
            yield _panel(rows, f"{names[0]} by {column}", label, keys)

    def against_truth(name: str) -> dict[str, str]:
        return {name: f"rewards/{name}", "true reward": TRUE + name, "the reward that it replaced": REPLACED + name}

    def by_seat(name: str) -> dict[str, str]:
        return {seat: f"seat/{seat}/{name}" for seat in seats}

    rewards = sorted(family("rewards/") | family("eval/rewards/") | family("eval_sampled/rewards/"))
    remembered = {name: key for name, key in family("credit/").items() if any(row.get(key) for row in rows)}
    if any(name.endswith("lag_0") for name in remembered):  # These have a picture of their own.
        remembered = {name: key for name, key in remembered.items() if not re.fullmatch(LAG_METRICS, name)}
    seats = dict.fromkeys(name.partition("/")[0] for name in family("seat/"))
    ends = {name: key for name, key in family("end/").items() if any(row.get(key) for row in rows)}
    return {
        "Learning": [_panel(rows, name, "", everywhere(name)) for name in names],
        "By reward": [_panel(rows, name, "", everywhere(f"rewards/{name}")) for name in rewards],
        "By kind of task": [panel for item in kinds_by_column([*own_rows, *later]).items() for panel in by_kind(*item)],
        "By seat": [_panel(rows, name, "", by_seat(name)) for name in (*names, "entropy")],
        "Signs of reward hacking": [
            *(_panel(rows, name, "exploited if it alone rises", against_truth(name)) for name in family(TRUE)),
            *(_panel(rows, name, note, {name: name}, top=1) for name, note in HACKING.items()),
        ],
        "Health and speed": [
            *(_panel(rows, name, note, {name: name}) for name, note in HEALTH.items()),
            _panel(rows, "the credit's memory", "what its `metrics` gives", remembered),
            _panel(rows, "end reasons", "share of episodes", ends, top=1),
            _panel(rows, "time by phase", "seconds a step", {phase: f"time/{phase}" for phase in PHASES}),
            _panel(rows, "warm-up loss", "by supervised step", {"warm-up loss": "warmup/loss"}, along="warmup/step"),
        ],
    }


def _panel(
    rows: Rows, title: str, note: str, keys: Mapping[str, str], along: str = "step", top: float = 0
) -> dict[str, Any] | None:
    """Builds one chart with a line for each of `keys`, or returns None if no row has any.

    Its axes start at 0 or below, and the vertical one reaches at least `top`.
    """
    lines = {}
    for colour, (label, key) in enumerate(keys.items()):
        points = np.array([(row[along], row[key]) for row in rows if row.get(key) is not None], float)
        if len(points):
            means = [part.mean(0).tolist() for part in np.array_split(points, min(len(points), POINTS))]
            lines[label] = {"colour": colour, "points": means, "last": points[-1, 1]}
    if not lines:
        return None
    xs, ys = zip(*(point for line in lines.values() for point in line["points"]), strict=True)
    steps = [tick for tick in _ticks(xs) if tick <= max(xs) and tick == int(tick)]
    axes = {"steps": steps, "right": max(*xs, 1), "ticks": _ticks([*ys, top])}
    return {"title": title, "note": note, "lines": lines, "legend": len(keys) > 1 or title not in keys, **axes}


def _ticks(values: Sequence[float]) -> list[float]:
    """Returns a few round numbers that span 0 and the values."""
    low, high = min(0, *values), max(0, *values)
    high = 1 if high - low < 1e-30 else high
    unit = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [gap * n for n in range(math.floor(low / gap + 1e-6), math.ceil(high / gap - 1e-6) + 1)]
