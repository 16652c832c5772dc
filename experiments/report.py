"""Draws a run's curves, episodes and config as one page, report.html, which needs no script or other file."""

import argparse
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict

from experiments import cli
from experiments.resuming import history
from experiments.viewer import render, view
from rl.groups import by_group
from rl.run.metrics import REPLACED, TRUE, kind, measure_of
from rl.run.workdir import episode_files, load_config, load_episodes, load_metrics, locate, replace
from sampling.episode import Episode

__all__ = ["write_report"]

Rows = Sequence[Mapping[str, Any]]

PRESETS = ("grpo_or", "reward_to_go", "mt_grpo")
"""The first two that the run did not train with are shown beside its own advantages."""
POINTS = 300
"""A longer curve is drawn as the means of this many stretches."""
HEALTH = {
    "loss": "the policy loss, which does not measure progress",
    "grad_norm": "before clipping",
    "entropy": "nats per policy token; near 0, groups stop differing",
    "logp_gap": "sampler against trainer, at equal weights",
    "kl": "from the reference policy",
    "policy_tokens": "per episode",
    "learning_rate": "after the ramp and the schedule",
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
NOT_SCORES = {*HEALTH, *HACKING, "tasks", "turns", "logp_rewarded"}
PHASES = ("compile", "prefill", "decode", "tools", "reward_models", "update")


def write_report(workdir: str | os.PathLike) -> epath.Path:
    """Writes `report.html` in a workdir, from whatever the run has stored so far, and returns its path."""
    path, config, rows = locate(workdir), load_config(workdir), load_metrics(workdir)
    evaluations = [row for row in rows if kind(row) == "eval"]
    page = render(
        "report.html.jinja",
        name=path.name,
        config={key: json.dumps(value, ensure_ascii=False) for key, value in flatten_dict(config, sep=".").items()},
        model=config["model"]["name"],
        credit=config["credit"] if isinstance(config["credit"], str) else "custom",
        step=max((row["step"] for row in rows), default=0),
        steps=config["steps"],
        ends=evaluations[:1] + evaluations[1:][-1:],
        scores=_table_rows(evaluations),
        code=[version for version in history.CODE.read(path) if version["changed"]],
        rates=history.RATES.read(path),
        sections={title: found for title, panels in _sections(rows).items() if (found := list(filter(None, panels)))},
        views=list(_views(path, config["credit"])),
    )
    replace(path / "report.html", page.encode())
    return path / "report.html"


def scores(rows: Rows) -> list[str]:
    """The held-out metrics that say how well the policy does, without their prefix. The measure of success is first."""
    keys = [key for row in rows if kind(row) == "eval" for key in row]
    names = dict.fromkeys(name for key in keys if re.fullmatch(r"(metrics/)?[^/]+", name := key.partition("/")[2]))
    measure = measure_of(keys)
    return sorted(
        (name for name in names if name not in NOT_SCORES), key=lambda name: (name != measure, name != "reward")
    )


def _table_rows(evaluations: Rows) -> list[str]:
    """The scores, each also by suite and by seat, and the counts of invalid episodes where there are any."""
    names = {key.partition("/")[2]: value for row in evaluations for key, value in row.items() if value}
    suites = sorted({match[0] for name in names if (match := re.match(r"(suite|seat)/[^/]+/", name))})
    left_out = [name for name in sorted(names) if name.endswith("faults/invalid")]
    return [*(suite + name for suite in ("", *suites) for name in scores(evaluations)), *left_out]


def _sections(rows: Rows) -> dict[str, list[dict[str, Any] | None]]:
    def family(prefix: str) -> dict[str, str]:
        return {key.removeprefix(prefix): key for row in rows for key in row if key.startswith(prefix)}

    def everywhere(name: str) -> dict[str, str]:
        return {"training": name, "held out, greedy": f"eval/{name}", "held out, sampled": f"eval_sampled/{name}"}

    def against_truth(name: str) -> dict[str, str]:
        return {name: f"rewards/{name}", "true reward": TRUE + name, "the reward that it replaced": REPLACED + name}

    def by_seat(name: str) -> dict[str, str]:
        return {seat: f"seat/{seat}/{name}" for seat in seats}

    seats = dict.fromkeys(name.partition("/")[0] for name in family("seat/"))
    ends = {name: key for name, key in family("end/").items() if any(row.get(key) for row in rows)}
    return {
        "Learning": [
            *(_panel(rows, name, "", everywhere(name)) for name in scores(rows) or ["reward"]),
            _panel(rows, "rewards by name", "", family("rewards/")),
        ],
        "By seat": [_panel(rows, name, "", by_seat(name)) for name in (*(scores(rows) or ["reward"]), "entropy")],
        "Signs of reward hacking": [
            *(_panel(rows, name, "exploited if it alone rises", against_truth(name)) for name in family(TRUE)),
            *(_panel(rows, name, note, {name: name}, top=1) for name, note in HACKING.items()),
        ],
        "Health and speed": [
            *(_panel(rows, name, note, {name: name}) for name, note in HEALTH.items()),
            _panel(rows, "end reasons", "share of episodes", ends, top=1),
            _panel(rows, "time by phase", "seconds a step", {phase: f"time/{phase}" for phase in PHASES}),
            _panel(rows, "warm-up loss", "by supervised step", {"warm-up loss": "warmup/loss"}, along="warmup/step"),
        ],
    }


def _panel(
    rows: Rows, title: str, note: str, keys: Mapping[str, str], along: str = "step", top: float = 0
) -> dict[str, Any] | None:
    """A chart, or None if no row has its keys. Its axes start at 0 or below, and the vertical one reaches `top`."""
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
    """A few round numbers that span 0 and the values."""
    low, high = min(0, *values), max(0, *values)
    high = 1 if high - low < 1e-30 else high
    unit = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [gap * n for n in range(math.floor(low / gap + 1e-6), math.ceil(high / gap - 1e-6) + 1)]


def _views(workdir: epath.Path, credit: Any) -> Iterator[tuple[str, str]]:
    """Only the last batch is scored again, since each credit takes a compilation."""
    if steps := sorted(episode_files(workdir, "train").values()):
        presets = [name for name in PRESETS if name != credit][:2]
        for step in sorted({steps[0], steps[-1]}, reverse=True):
            credits = [None, *presets] if step == steps[-1] else None
            episodes = load_episodes(workdir, step)
            yield f"Training, step {step}", view(episodes, credits, where=_telling(episodes).__contains__).html
    if steps := sorted(episode_files(workdir, "eval").values()):
        yield f"Held out, greedy, step {steps[-1]}", view(load_episodes(workdir, steps[-1], "eval"), limit=8).html


def _telling(episodes: Iterable[Episode]) -> set[Episode]:
    """From the two groups whose rewards differ in the most ways, up to four episodes each, from best to worst."""
    kinds = [{round(e.reward(), 6) if e.valid else -math.inf: e for e in group} for group in by_group(episodes)]
    chosen = set()
    for by_reward in sorted(kinds, key=len, reverse=True)[:2]:
        ranked = [by_reward[reward] for reward in sorted(by_reward)]
        chosen |= {ranked[round(place)] for place in np.linspace(0, len(ranked) - 1, 4)}
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.report", description=__doc__)
    parser.add_argument("--workdir", required=True, help="a run's folder or gs:// URL; the run may still be going")
    jax.config.update("jax_platforms", "cpu")  # The run may hold the accelerators.
    print(write_report(parser.parse_args().workdir))


if __name__ == "__main__":
    cli.run(main)
