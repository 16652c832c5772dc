"""Draws a run's curves, episodes and config as report.html, which needs no script. It links to further episodes."""

import argparse
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict

from experiments import cli
from experiments.outputs.charts import Rows, kinds_by_column, scores, sections
from experiments.outputs.reach import reaches
from experiments.resuming import history
from experiments.resuming.stored_config import credit_name
from experiments.viewer import render, tagged_view, view
from rl.groups import by_group
from rl.kinds import MOST_KINDS, check_columns, columns_of, kind_of
from rl.metrics import kind
from rl.settings import Eval
from rl.stages import SUCCESS, success_of
from rl.storage.checkpoints import saved_steps
from rl.storage.evaluations import Design, best_checkpoint, first_and_last, later_folders, metrics_by_kind
from rl.storage.workdir import episode_files, load_config, load_episodes, locate, replace
from sampling.episode import Episode

__all__ = ["write_report"]

FOLDER = "report"
SPLITS = {"train": "training", "eval": "held out, greedy", "eval_sampled": "held out, sampled"}
BUDGET = 2**21
"""The stored bytes of each split that get pages without being asked for. A page is about twenty times its batch."""


PRESETS = ("grpo_or", "reward_to_go", "mt_grpo")
"""The first two that the run did not train with are shown beside its own advantages."""


class Batch(NamedTuple):
    """One stored file of episodes. Its `source` is the workdir, or the folder of a later evaluation."""

    source: epath.Path
    split: str
    step: int
    file: epath.Path
    name: str

    @property
    def page(self) -> str:
        """Returns the path of its HTML page, relative to the workdir."""
        return f"{FOLDER}/{self.split}-{self.name}.html"


def stored_batches(workdir: epath.Path, later: Sequence[epath.Path], split: str) -> list[Batch]:
    """Lists a split's stored batches: the run's own, and then those in the folders of `later` evaluations."""
    found = [Batch(workdir, split, step, file, str(step)) for file, step in episode_files(workdir, split).items()]
    for folder in later:
        files = episode_files(folder, split).items()
        found += [Batch(folder, split, step, file, f"{folder.name}-evaluate") for file, step in files]
    return found


def write_pages(workdir: epath.Path, batches: Sequence[Batch], steps: Collection[int]) -> set[Batch]:
    """Writes a page for each of `steps`, and for as many other batches as `BUDGET` allows.

    Returns:
        The batches that have a page.
    """
    if not batches:
        return set()
    stride = math.ceil(len(batches) * batches[-1].file.stat().length / BUDGET)
    wanted = {*batches[::-stride], *(batch for batch in batches if batch.step in steps)}
    pages = set((workdir / FOLDER).glob("*.html"))  # One request to a bucket, and not one for each step.
    current = {batch for batch in batches if (own := workdir / batch.page) in pages and _is_newer(own, batch.file)}
    for batch in wanted - current:
        title = f"{workdir.name}: {SPLITS[batch.split]}, step {batch.step}"
        replace(
            workdir / batch.page, episodes_page(title, load_episodes(batch.source, batch.step, batch.split)).encode()
        )
    return wanted | current


def _is_newer(page: epath.Path, episodes: epath.Path) -> bool:
    return page.stat().mtime > episodes.stat().mtime


def episodes_page(title: str, episodes: Sequence[Episode], back: bool = True) -> str:
    """Renders a batch with its stored advantages, as HTML that a reader can filter with CSS alone.

    With `back`, the page links to the report.
    """
    choices: dict[str, dict[str, list[Episode]]] = defaultdict(lambda: defaultdict(list))
    for heading, label, episode in _labels([episode for episode in episodes if not episode.probe]):
        choices[heading][label].append(episode)
    numbers, tags = dict[tuple[str, str], int](), defaultdict(list)
    for heading, by_label in choices.items():
        for label, own in by_label.items():
            numbers[heading, label] = len(numbers)
            for episode in own:
                tags[episode].append(numbers[heading, label])
    filters = {
        heading: [(numbers[heading, label], label, len(own)) for label, own in sorted(by_label.items())]
        for heading, by_label in choices.items()
    }
    shown = tagged_view(episodes, tags).html
    return render("episodes.html.jinja", title=title, filters=filters, episodes=shown, back=back)


def _labels(episodes: Sequence[Episode]) -> Iterator[tuple[str, str, Episode]]:
    """Yields (heading, label, episode) for each filter that selects each episode."""
    tasks: Mapping[int, Episode] = {episode.group: episode for episode in episodes}
    counts = {c: len({kind_of(e.task, c) for e in tasks.values()}) for c in columns_of(e.task for e in episodes)}
    columns = [column for column, count in counts.items() if 1 < count <= MOST_KINDS]
    measures = [name.removeprefix(SUCCESS) for e in episodes for name in e.metrics if name.startswith(SUCCESS)]
    measure = next(iter(measures), "reward")
    for episode in episodes:
        score = success_of(episode) if measures else episode.reward()
        has_succeeded = episode.error is None and score is not None and score >= 1
        yield "result", f"successes ({measure} of 1 or more)" if has_succeeded else "failures", episode
        yield "ending", episode.end, episode
        if episode.seat:
            yield "seat", episode.seat, episode
        for column in columns:
            yield f"task's {column}", kind_of(episode.task, column), episode


def write_report(workdir: str | os.PathLike, *, by: Sequence[str] = (), steps: Collection[int] = ()) -> epath.Path:
    """Writes `report.html` in a workdir, from whatever the run has stored so far, and returns its path.

    Args:
        by: Columns of `Task.info` by which to give held-out scores, besides those of the run's `eval.by`.
        steps: Steps whose episodes get a page, besides those that fit a budget.
    """
    path, config = locate(workdir), load_config(workdir)
    later = later_folders(path)
    columns = [*Eval(by=config.get("eval", {}).get("by", ())).columns, *by]
    rows = metrics_by_kind(path, columns)
    evaluations = [row for row in rows if kind(row) == "eval"]
    largest = _largest([row for folder in later for row in metrics_by_kind(folder, columns)])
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
        sections=sections(rows, largest),
        reaches=reaches(rows),
        batches={SPLITS[split]: (own, write_pages(path, own, steps)) for split, own in batches.items() if own},
        views=list(_views(path, config["credit"])),
    )
    replace(path / "report.html", page.encode())
    return path / "report.html"


def _largest(evaluations: Rows) -> Rows:
    """Keeps, for each step, the latest of its evaluations with the most tasks."""
    by_step = {row["step"]: row for row in sorted(evaluations, key=lambda row: Design.of(row).tasks)}
    return [by_step[step] for step in sorted(by_step)]


def _check_asked(batches: Sequence[Batch], by: Sequence[str], steps: Collection[int]) -> None:
    stored = sorted({batch.step for batch in batches})
    if missing := sorted(set(steps) - set(stored)):
        raise ValueError(f"Step {missing[0]} has no stored episodes. The last steps that have some are {stored[-20:]}.")
    for batch in [batch for batch in batches if batch.split != "train"][:1] if by else ():
        check_columns([episode.task for episode in load_episodes(batch.source, batch.step, batch.split)], by, "--by")


def _kinds_table(evaluations: Rows) -> list[tuple[str, str]]:
    """Returns a label for each kind of task, with the prefix that its metrics have after the split's name."""
    kinds = kinds_by_column(evaluations[-1:])
    return [(f"{column} is {own}", f"by/{column}/{own}/") for column in kinds for own in kinds[column]]


def _table_rows(evaluations: Rows) -> list[str]:
    """Lists the metrics of the table: each score, also by suite and by seat, and any counts of invalid episodes."""
    names = {key.partition("/")[2]: value for row in evaluations for key, value in row.items() if value}
    suites = sorted({match[0] for name in names if (match := re.match(r"(suite|seat)/[^/]+/", name))})
    left_out = [name for name in sorted(names) if name.endswith("faults/invalid")]
    return [*(suite + name for suite in ("", *suites) for name in scores(evaluations)), *left_out]


def _views(workdir: epath.Path, credit: Any) -> Iterator[tuple[str, str]]:
    """Yields the title and the HTML of each sample of episodes.

    Only the last batch is also shown under other credits, since each credit takes a compilation.
    """
    if steps := sorted(episode_files(workdir, "train").values()):
        presets = [name for name in PRESETS if name != credit][:2]
        for step in sorted({steps[0], steps[-1]}, reverse=True):
            credits = [None, *presets] if step == steps[-1] else None
            episodes = load_episodes(workdir, step)
            yield f"Training, step {step}", view(episodes, credits, where=_varied_episodes(episodes).__contains__).html
    if steps := sorted(episode_files(workdir, "eval").values()):
        yield f"Held out, greedy, step {steps[-1]}", view(load_episodes(workdir, steps[-1], "eval"), limit=8).html


def _varied_episodes(episodes: Iterable[Episode]) -> set[Episode]:
    """Picks up to four episodes, from best to worst, from each of the two groups with the most distinct rewards."""
    kinds = [{round(e.reward(), 6) if e.valid else -math.inf: e for e in group} for group in by_group(episodes)]
    chosen = set()
    for by_reward in sorted(kinds, key=len, reverse=True)[:2]:
        ranked = [by_reward[reward] for reward in sorted(by_reward)]
        chosen |= {ranked[round(place)] for place in np.linspace(0, len(ranked) - 1, 4)}
    return chosen


def main() -> None:
    """Runs the command with this process's arguments."""
    parser = argparse.ArgumentParser("python -m experiments.report", description=__doc__)
    parser.add_argument("--workdir", required=True, help="a run's folder or gs:// URL; the run may still be going")
    parser.add_argument("--by", default="", metavar="COLUMN,COLUMN", help="give held-out scores by these of task.info")
    parser.add_argument("--step", type=int, action="append", default=[], help="give this step's episodes a page")
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # The run may hold the accelerators.
    print(write_report(flags.workdir, by=Eval(by=flags.by).columns, steps=flags.step))


if __name__ == "__main__":
    cli.run(main)
