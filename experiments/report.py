"""Draws a run's curves, episodes and config as report.html, which needs no script. It links to further episodes."""

import argparse
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict

from experiments import cli
from experiments.outputs.episode_pages import SPLITS, Batch, stored_batches, write_pages
from experiments.outputs.stored_kinds import metrics_by_kind
from experiments.resuming import history
from experiments.resuming.stored_config import credit_name
from experiments.viewer import render, view
from rl.groups import by_group
from rl.kinds import check_columns
from rl.run import later_evaluations
from rl.run.best import Design, best_checkpoint, first_and_last
from rl.run.checkpoints import saved_steps
from rl.run.metrics import REPLACED, TRUE, kind, measure_of
from rl.run.workdir import episode_files, load_config, load_episodes, locate, replace
from rl.settings import Eval
from sampling.episode import Episode

__all__ = ["write_report"]

Rows = Sequence[Mapping[str, Any]]

PRESETS = ("grpo_or", "reward_to_go", "mt_grpo")
"""The first two that the run did not train with are shown beside its own advantages."""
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
    "learning_rate": "after the ramp and the schedule",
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
NOT_SCORES = {*HEALTH, *HACKING, "tasks", "episodes", "turns", "logp_rewarded"}
PHASES = ("compile", "prefill", "decode", "tools", "reward_models", "update")


def write_report(workdir: str | os.PathLike, *, by: Sequence[str] = (), steps: Collection[int] = ()) -> epath.Path:
    """Writes `report.html` in a workdir, from whatever the run has stored so far, and returns its path.

    Args:
        by: Columns of `Task.info` by which to give held-out scores, besides those of the run's `eval.by`.
        steps: Steps whose episodes get a page, besides those that fit a budget.
    """
    path, config = locate(workdir), load_config(workdir)
    later = later_evaluations.folders(path)
    columns = [*Eval(by=config.get("eval", {}).get("by", ())).columns, *by]
    rows = metrics_by_kind(path, columns)
    evaluations = [row for row in rows if kind(row) == "eval"]
    later_rows = _largest([row for folder in later for row in metrics_by_kind(folder, columns)])
    batches = {split: stored_batches(path, later, split) for split in SPLITS}
    _check_asked([batch for own in batches.values() for batch in own], by, steps)
    page = render(
        "report.html.jinja",
        name=path.name,
        config={key: json.dumps(value, ensure_ascii=False) for key, value in flatten_dict(config, sep=".").items()},
        model=config["model"]["name"],
        credit=credit_name(config["credit"]),
        step=max((row["step"] for row in rows), default=0),
        steps=config["steps"],
        ends=first_and_last(rows),
        scores=_table_rows(evaluations),
        kinds=_kinds_table(evaluations),
        best=best_checkpoint(path, saved_steps(path)),
        code=[version for version in history.CODE.read(path) if version["changed"]],
        rates=history.CHANGES.read(path),
        sections={
            title: found for title, own in _sections(rows, later_rows).items() if (found := list(filter(None, own)))
        },
        batches={SPLITS[split]: (own, write_pages(path, own, steps)) for split, own in batches.items() if own},
        views=list(_views(path, config["credit"])),
    )
    replace(path / "report.html", page.encode())
    return path / "report.html"


def _largest(evaluations: Rows) -> Rows:
    """For each step, the latest of its evaluations with the most tasks."""
    by_step = {row["step"]: row for row in sorted(evaluations, key=lambda row: Design.of(row).tasks)}
    return [by_step[step] for step in sorted(by_step)]


def _check_asked(batches: Sequence[Batch], by: Sequence[str], steps: Collection[int]) -> None:
    stored = sorted({batch.step for batch in batches})
    if missing := sorted(set(steps) - set(stored)):
        raise ValueError(f"Step {missing[0]} has no stored episodes. The last steps that have some are {stored[-20:]}.")
    for batch in [batch for batch in batches if batch.split != "train"][:1] if by else ():
        check_columns([episode.task for episode in load_episodes(batch.source, batch.step, batch.split)], by, "--by")


def _kinds(rows: Rows) -> dict[str, list[str]]:
    """The kinds that some evaluations give scores for, by column."""
    found = {match.groups() for row in rows for key in row if (match := re.fullmatch(r"\w+/by/(.+?)/(.+?)/tasks", key))}
    return {column: sorted(own for other, own in found if other == column) for column, _ in sorted(found)}


def _kinds_table(evaluations: Rows) -> list[tuple[str, str]]:
    """A label for each kind of task, and how its keys begin after the split."""
    kinds = _kinds(evaluations[-1:])
    return [(f"{column} is {own}", f"by/{column}/{own}/") for column in kinds for own in kinds[column]]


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


def _sections(own_rows: Rows, later: Rows) -> dict[str, list[dict[str, Any] | None]]:
    """The keys of `later` evaluations get a prefix, since they may have had other sizes than the run's own."""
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
    seats = dict.fromkeys(name.partition("/")[0] for name in family("seat/"))
    ends = {name: key for name, key in family("end/").items() if any(row.get(key) for row in rows)}
    return {
        "Learning": [_panel(rows, name, "", everywhere(name)) for name in names],
        "By reward": [_panel(rows, name, "", everywhere(f"rewards/{name}")) for name in rewards],
        "By kind of task": [panel for item in _kinds([*own_rows, *later]).items() for panel in by_kind(*item)],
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
    parser.add_argument("--by", default="", metavar="COLUMN,COLUMN", help="give held-out scores by these of task.info")
    parser.add_argument("--step", type=int, action="append", default=[], help="give this step's episodes a page")
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # The run may hold the accelerators.
    print(write_report(flags.workdir, by=Eval(by=flags.by).columns, steps=flags.step))


if __name__ == "__main__":
    cli.run(main)
